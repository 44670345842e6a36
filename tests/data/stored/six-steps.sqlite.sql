-- The store of six migration steps, as release a3dc5d0 wrote it. Every later release must open it, so never edit it.
BEGIN TRANSACTION;
CREATE TABLE hostler_call_ranks (
	hour BIGINT NOT NULL, 
	subject TEXT NOT NULL, 
	calls DOUBLE NOT NULL, 
	first DOUBLE NOT NULL, 
	first_five DOUBLE NOT NULL, 
	reciprocal DOUBLE NOT NULL, 
	unlearned_first DOUBLE NOT NULL, 
	unlearned_first_five DOUBLE NOT NULL, 
	unlearned_reciprocal DOUBLE NOT NULL, 
	PRIMARY KEY (hour, subject)
);
INSERT INTO "hostler_call_ranks" VALUES(499665,'dev',1.0,0.0,0.0,0.0,0.0,0.0,0.0);
CREATE TABLE hostler_counters (
	name TEXT NOT NULL, 
	value BIGINT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "hostler_counters" VALUES('keys',3);
INSERT INTO "hostler_counters" VALUES('usage',2);
INSERT INTO "hostler_counters" VALUES('declarations',1798796966980979);
INSERT INTO "hostler_counters" VALUES('learning',1798796968675925);
CREATE TABLE hostler_declarations (
	name TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "hostler_declarations" VALUES('declared',1798796966896052,'{"name":"declared","revision":1798796966896052,"applied":1798796966896052,"wanted":{"id":"c4b01941c0e6","document":{"weights":"hf:acme/m:Q8_0","context":512},"pin":{"repository":"acme/m","commit":"05239ff24782f2c2566696b17bc441b551148390","files":[{"path":"m-Q8_0.gguf","size":13,"hash":"34aff242c701918f6b94ac45e0ab25de63618862a50d6608421bf02e1f8cd18c"}],"weights":"m-Q8_0.gguf","projector":""},"created":1798796966},"nodes":["c"],"stable":{"id":"c4b01941c0e6","document":{"weights":"hf:acme/m:Q8_0","context":512},"pin":{"repository":"acme/m","commit":"05239ff24782f2c2566696b17bc441b551148390","files":[{"path":"m-Q8_0.gguf","size":13,"hash":"34aff242c701918f6b94ac45e0ab25de63618862a50d6608421bf02e1f8cd18c"}],"weights":"m-Q8_0.gguf","projector":""},"created":1798796966}}');
INSERT INTO "hostler_declarations" VALUES('cloud',1798796966980979,'{"name":"cloud","revision":1798796966980979,"applied":1798796966980979,"wanted":{"id":"f2fae8cadd87","document":{"engine":"external","url":"http://127.0.0.1:9/v1","api_key":"typed-in-a-declaration-5e1f"},"pin":null,"created":1798796966},"nodes":["c"],"stable":{"id":"f2fae8cadd87","document":{"engine":"external","url":"http://127.0.0.1:9/v1","api_key":"typed-in-a-declaration-5e1f"},"pin":null,"created":1798796966}}');
CREATE TABLE hostler_key_activity (
	name TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	last_used DOUBLE NOT NULL, 
	day BIGINT NOT NULL, 
	tokens BIGINT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "hostler_key_activity" VALUES('ann',1,1.7987969668607530594e+09,20819,9);
INSERT INTO "hostler_key_activity" VALUES('admin',2,1.79879696909102201459e+09,20819,0);
INSERT INTO "hostler_key_activity" VALUES('inference',1,1.79879696907903170581e+09,20819,16);
CREATE TABLE hostler_keys (
	digest TEXT NOT NULL, 
	name TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	ends_at DOUBLE, 
	document TEXT NOT NULL, 
	PRIMARY KEY (digest)
);
INSERT INTO "hostler_keys" VALUES('8893d04a4a51a26ecb2bee590219575950ff74733dd194020821dcb90645c1e9','ann',1,NULL,'{"digest":"8893d04a4a51a26ecb2bee590219575950ff74733dd194020821dcb90645c1e9","name":"ann","grant":{"allow":["inference","tools"],"models":["twin*","dev"],"tokens_per_day":1000},"created_at":1798796966.577736}');
INSERT INTO "hostler_keys" VALUES('573af65d7e8cb2110b934d0527b3afd30444a4b2b44df324a0bc57d514d00196','bob',3,1.79879696659406661989e+09,'{"digest":"573af65d7e8cb2110b934d0527b3afd30444a4b2b44df324a0bc57d514d00196","name":"bob","grant":{"allow":["inference","tools"]},"created_at":1798796966.5873415,"revoked_at":1798796966.5940666}');
CREATE TABLE hostler_ledger (
	id INTEGER NOT NULL, 
	format INTEGER NOT NULL, 
	revision BIGINT NOT NULL, 
	document TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "hostler_ledger" VALUES(1,1,8,'{"records":[{"local_id":"cloud","identity":"66303f29105c69e4b9df4760cc635f91","weights":"d7aa8c519cd54298df772b189f92be00","ids":["cloud"],"holders":["c"],"leavers":[],"disabled":false,"home":""},{"local_id":"declared","identity":"0ffed8373a44f9dc38612677c2e7242b","weights":"36d0087974cd8b8dd1662a776163afee","ids":["declared"],"holders":["c"],"leavers":[],"disabled":false,"home":""},{"local_id":"dev","identity":"78216079a9d4ca05bdac17a41d54ac5a","weights":"","ids":["dev"],"holders":["b"],"leavers":[],"disabled":false,"home":"b"},{"local_id":"off","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["off"],"holders":["b"],"leavers":[],"disabled":true,"home":""},{"local_id":"own","identity":"8237411379ad09367782a58d837a00e2","weights":"bc47198983113dd1e3d15441bff3e8af","ids":["own"],"holders":["c"],"leavers":[],"disabled":false,"home":""},{"local_id":"twin","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["twin"],"holders":["b"],"leavers":[],"disabled":false,"home":""},{"local_id":"twin","identity":"3f0fdb09b425f6ffc9e69f7db13617ac","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["twin-2"],"holders":["a"],"leavers":[],"disabled":false,"home":""}],"drained":["drained"]}');
CREATE TABLE hostler_lessons (
	subject TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	lines TEXT NOT NULL, 
	PRIMARY KEY (subject, revision)
);
INSERT INTO "hostler_lessons" VALUES('dev',1798796967663482,'{"kind":"mcp-tool-router learned","format":1,"day":20819,"signature":"","tools":[["apple",1.0]],"words":{"a5477dd8":[[0,1.0]]}}');
CREATE TABLE hostler_migrations (
	step INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	PRIMARY KEY (step)
);
INSERT INTO "hostler_migrations" VALUES(1,'create_ledger');
INSERT INTO "hostler_migrations" VALUES(2,'create_sightings');
INSERT INTO "hostler_migrations" VALUES(3,'create_accounts');
INSERT INTO "hostler_migrations" VALUES(4,'create_declarations');
INSERT INTO "hostler_migrations" VALUES(5,'create_learning');
INSERT INTO "hostler_migrations" VALUES(6,'create_roster');
CREATE TABLE hostler_roster (
	node_id TEXT NOT NULL, 
	address TEXT NOT NULL, 
	version TEXT NOT NULL, 
	PRIMARY KEY (node_id)
);
INSERT INTO "hostler_roster" VALUES('b','127.0.0.1','0.1.0');
INSERT INTO "hostler_roster" VALUES('a','127.0.0.1','0.1.0');
INSERT INTO "hostler_roster" VALUES('drained','127.0.0.1','0.1.0');
INSERT INTO "hostler_roster" VALUES('c','127.0.0.1','0.1.0');
CREATE TABLE hostler_sightings (
	master TEXT NOT NULL, 
	beat BIGINT NOT NULL, 
	nodes TEXT NOT NULL, 
	PRIMARY KEY (master)
);
CREATE TABLE hostler_subjects (
	name TEXT NOT NULL, 
	published BIGINT NOT NULL, 
	lessons BIGINT NOT NULL, 
	waiting BIGINT NOT NULL, 
	published_at DOUBLE, 
	due_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "hostler_subjects" VALUES('dev',1798796968675925,1,0,1.79879696867573356626e+09,NULL);
CREATE TABLE hostler_usage (
	hour BIGINT NOT NULL, 
	"key" TEXT NOT NULL, 
	model TEXT NOT NULL, 
	requests BIGINT NOT NULL, 
	prompt_tokens BIGINT NOT NULL, 
	completion_tokens BIGINT NOT NULL, 
	tool_calls BIGINT NOT NULL, 
	PRIMARY KEY (hour, "key", model)
);
INSERT INTO "hostler_usage" VALUES(499665,'ann','twin',1,7,2,0);
INSERT INTO "hostler_usage" VALUES(499665,'ann','dev',1,0,0,1);
INSERT INTO "hostler_usage" VALUES(499665,'admin','dev',21,0,0,20);
INSERT INTO "hostler_usage" VALUES(499665,'inference','own',1,7,1,0);
INSERT INTO "hostler_usage" VALUES(499665,'inference','declared',1,7,1,0);
CREATE TABLE hostler_usage_writers (
	writer TEXT NOT NULL, 
	batch BIGINT NOT NULL, 
	sealed_at DOUBLE NOT NULL, 
	PRIMARY KEY (writer)
);
INSERT INTO "hostler_usage_writers" VALUES('4df60e81f830b5ac',2,1.79879696919435238837e+09);
CREATE INDEX ix_hostler_keys_revision ON hostler_keys (revision);
CREATE INDEX ix_hostler_keys_name ON hostler_keys (name);
CREATE INDEX ix_hostler_key_activity_revision ON hostler_key_activity (revision);
CREATE INDEX ix_hostler_declarations_revision ON hostler_declarations (revision);
COMMIT;
