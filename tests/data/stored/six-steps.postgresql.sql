-- The store of six migration steps, as release a3dc5d0 wrote it. Every later release must open it, so never edit it.
CREATE TABLE public.hostler_call_ranks (
    hour bigint NOT NULL,
    subject text NOT NULL,
    calls double precision NOT NULL,
    first double precision NOT NULL,
    first_five double precision NOT NULL,
    reciprocal double precision NOT NULL,
    unlearned_first double precision NOT NULL,
    unlearned_first_five double precision NOT NULL,
    unlearned_reciprocal double precision NOT NULL
);
CREATE TABLE public.hostler_counters (
    name text NOT NULL,
    value bigint NOT NULL
);
CREATE TABLE public.hostler_declarations (
    name text NOT NULL,
    revision bigint NOT NULL,
    document text NOT NULL
);
CREATE TABLE public.hostler_key_activity (
    name text NOT NULL,
    revision bigint NOT NULL,
    last_used double precision NOT NULL,
    day bigint NOT NULL,
    tokens bigint NOT NULL
);
CREATE TABLE public.hostler_keys (
    digest text NOT NULL,
    name text NOT NULL,
    revision bigint NOT NULL,
    ends_at double precision,
    document text NOT NULL
);
CREATE TABLE public.hostler_ledger (
    id integer NOT NULL,
    format integer NOT NULL,
    revision bigint NOT NULL,
    document text NOT NULL
);
CREATE TABLE public.hostler_lessons (
    subject text NOT NULL,
    revision bigint NOT NULL,
    lines text NOT NULL
);
CREATE TABLE public.hostler_migrations (
    step integer NOT NULL,
    name text NOT NULL
);
CREATE TABLE public.hostler_roster (
    node_id text NOT NULL,
    address text NOT NULL,
    version text NOT NULL
);
CREATE TABLE public.hostler_sightings (
    master text NOT NULL,
    beat bigint NOT NULL,
    nodes text NOT NULL
);
CREATE TABLE public.hostler_subjects (
    name text NOT NULL,
    published bigint NOT NULL,
    lessons bigint NOT NULL,
    waiting bigint NOT NULL,
    published_at double precision,
    due_at double precision
);
CREATE TABLE public.hostler_usage (
    hour bigint NOT NULL,
    key text NOT NULL,
    model text NOT NULL,
    requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    tool_calls bigint NOT NULL
);
CREATE TABLE public.hostler_usage_writers (
    writer text NOT NULL,
    batch bigint NOT NULL,
    sealed_at double precision NOT NULL
);
INSERT INTO public.hostler_call_ranks VALUES (499665, 'dev', 1, 0, 0, 0, 0, 0, 0);
INSERT INTO public.hostler_counters VALUES ('keys', 3);
INSERT INTO public.hostler_counters VALUES ('declarations', 1798796973683808);
INSERT INTO public.hostler_counters VALUES ('learning', 1798796975400568);
INSERT INTO public.hostler_counters VALUES ('usage', 3);
INSERT INTO public.hostler_declarations VALUES ('declared', 1798796973594435, '{"name":"declared","revision":1798796973594435,"applied":1798796973594435,"wanted":{"id":"c4b01941c0e6","document":{"weights":"hf:acme/m:Q8_0","context":512},"pin":{"repository":"acme/m","commit":"05239ff24782f2c2566696b17bc441b551148390","files":[{"path":"m-Q8_0.gguf","size":13,"hash":"34aff242c701918f6b94ac45e0ab25de63618862a50d6608421bf02e1f8cd18c"}],"weights":"m-Q8_0.gguf","projector":""},"created":1798796973},"nodes":["c"],"stable":{"id":"c4b01941c0e6","document":{"weights":"hf:acme/m:Q8_0","context":512},"pin":{"repository":"acme/m","commit":"05239ff24782f2c2566696b17bc441b551148390","files":[{"path":"m-Q8_0.gguf","size":13,"hash":"34aff242c701918f6b94ac45e0ab25de63618862a50d6608421bf02e1f8cd18c"}],"weights":"m-Q8_0.gguf","projector":""},"created":1798796973}}');
INSERT INTO public.hostler_declarations VALUES ('cloud', 1798796973683808, '{"name":"cloud","revision":1798796973683808,"applied":1798796973683808,"wanted":{"id":"f2fae8cadd87","document":{"engine":"external","url":"http://127.0.0.1:9/v1","api_key":"typed-in-a-declaration-5e1f"},"pin":null,"created":1798796973},"nodes":["c"],"stable":{"id":"f2fae8cadd87","document":{"engine":"external","url":"http://127.0.0.1:9/v1","api_key":"typed-in-a-declaration-5e1f"},"pin":null,"created":1798796973}}');
INSERT INTO public.hostler_key_activity VALUES ('ann', 1, 1798796973.5592608, 20819, 9);
INSERT INTO public.hostler_key_activity VALUES ('inference', 2, 1798796975.709954, 20819, 16);
INSERT INTO public.hostler_key_activity VALUES ('admin', 3, 1798796975.7215655, 20819, 0);
INSERT INTO public.hostler_keys VALUES ('c92742d1fe94b669491e674ee4f1b9a50ded0f28468043d074f9078b02a42bc4', 'ann', 1, NULL, '{"digest":"c92742d1fe94b669491e674ee4f1b9a50ded0f28468043d074f9078b02a42bc4","name":"ann","grant":{"allow":["inference","tools"],"models":["twin*","dev"],"tokens_per_day":1000},"created_at":1798796973.3494344}');
INSERT INTO public.hostler_keys VALUES ('baf78c6e874d167b9bbdea47bfc6945685d9ec1cb65c7062177589e2f6373991', 'bob', 3, 1798796973.3662527, '{"digest":"baf78c6e874d167b9bbdea47bfc6945685d9ec1cb65c7062177589e2f6373991","name":"bob","grant":{"allow":["inference","tools"]},"created_at":1798796973.3598366,"revoked_at":1798796973.3662527}');
INSERT INTO public.hostler_ledger VALUES (1, 1, 8, '{"records":[{"local_id":"cloud","identity":"66303f29105c69e4b9df4760cc635f91","weights":"d7aa8c519cd54298df772b189f92be00","ids":["cloud"],"holders":["c"],"leavers":[],"disabled":false,"home":""},{"local_id":"declared","identity":"0ffed8373a44f9dc38612677c2e7242b","weights":"36d0087974cd8b8dd1662a776163afee","ids":["declared"],"holders":["c"],"leavers":[],"disabled":false,"home":""},{"local_id":"dev","identity":"78216079a9d4ca05bdac17a41d54ac5a","weights":"","ids":["dev"],"holders":["b"],"leavers":[],"disabled":false,"home":"b"},{"local_id":"off","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["off"],"holders":["b"],"leavers":[],"disabled":true,"home":""},{"local_id":"own","identity":"8237411379ad09367782a58d837a00e2","weights":"bc47198983113dd1e3d15441bff3e8af","ids":["own"],"holders":["c"],"leavers":[],"disabled":false,"home":""},{"local_id":"twin","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["twin"],"holders":["b"],"leavers":[],"disabled":false,"home":""},{"local_id":"twin","identity":"3f0fdb09b425f6ffc9e69f7db13617ac","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["twin-2"],"holders":["a"],"leavers":[],"disabled":false,"home":""}],"drained":["drained"]}');
INSERT INTO public.hostler_lessons VALUES ('dev', 1798796974379942, '{"kind":"mcp-tool-router learned","format":1,"day":20819,"signature":"","tools":[["apple",1.0]],"words":{"a5477dd8":[[0,1.0]]}}');
INSERT INTO public.hostler_migrations VALUES (1, 'create_ledger');
INSERT INTO public.hostler_migrations VALUES (2, 'create_sightings');
INSERT INTO public.hostler_migrations VALUES (3, 'create_accounts');
INSERT INTO public.hostler_migrations VALUES (4, 'create_declarations');
INSERT INTO public.hostler_migrations VALUES (5, 'create_learning');
INSERT INTO public.hostler_migrations VALUES (6, 'create_roster');
INSERT INTO public.hostler_roster VALUES ('b', '127.0.0.1', '0.1.0');
INSERT INTO public.hostler_roster VALUES ('a', '127.0.0.1', '0.1.0');
INSERT INTO public.hostler_roster VALUES ('drained', '127.0.0.1', '0.1.0');
INSERT INTO public.hostler_roster VALUES ('c', '127.0.0.1', '0.1.0');
INSERT INTO public.hostler_sightings VALUES ('fb3268e3134b71d3', 11, '{"b":false,"a":false,"drained":false,"c":false}');
INSERT INTO public.hostler_subjects VALUES ('dev', 1798796975400568, 1, 0, 1798796975.4001582, NULL);
INSERT INTO public.hostler_usage VALUES (499665, 'ann', 'twin', 1, 7, 2, 0);
INSERT INTO public.hostler_usage VALUES (499665, 'ann', 'dev', 1, 0, 0, 1);
INSERT INTO public.hostler_usage VALUES (499665, 'admin', 'dev', 21, 0, 0, 20);
INSERT INTO public.hostler_usage VALUES (499665, 'inference', 'own', 1, 7, 1, 0);
INSERT INTO public.hostler_usage VALUES (499665, 'inference', 'declared', 1, 7, 1, 0);
INSERT INTO public.hostler_usage_writers VALUES ('8f7dbe2d10b1ca7a', 3, 1798796975.8243296);
ALTER TABLE ONLY public.hostler_call_ranks
    ADD CONSTRAINT hostler_call_ranks_pkey PRIMARY KEY (hour, subject);
ALTER TABLE ONLY public.hostler_counters
    ADD CONSTRAINT hostler_counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.hostler_declarations
    ADD CONSTRAINT hostler_declarations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.hostler_key_activity
    ADD CONSTRAINT hostler_key_activity_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.hostler_keys
    ADD CONSTRAINT hostler_keys_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.hostler_ledger
    ADD CONSTRAINT hostler_ledger_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.hostler_lessons
    ADD CONSTRAINT hostler_lessons_pkey PRIMARY KEY (subject, revision);
ALTER TABLE ONLY public.hostler_migrations
    ADD CONSTRAINT hostler_migrations_pkey PRIMARY KEY (step);
ALTER TABLE ONLY public.hostler_roster
    ADD CONSTRAINT hostler_roster_pkey PRIMARY KEY (node_id);
ALTER TABLE ONLY public.hostler_sightings
    ADD CONSTRAINT hostler_sightings_pkey PRIMARY KEY (master);
ALTER TABLE ONLY public.hostler_subjects
    ADD CONSTRAINT hostler_subjects_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.hostler_usage
    ADD CONSTRAINT hostler_usage_pkey PRIMARY KEY (hour, key, model);
ALTER TABLE ONLY public.hostler_usage_writers
    ADD CONSTRAINT hostler_usage_writers_pkey PRIMARY KEY (writer);
CREATE INDEX ix_hostler_declarations_revision ON public.hostler_declarations USING btree (revision);
CREATE INDEX ix_hostler_key_activity_revision ON public.hostler_key_activity USING btree (revision);
CREATE INDEX ix_hostler_keys_name ON public.hostler_keys USING btree (name);
CREATE INDEX ix_hostler_keys_revision ON public.hostler_keys USING btree (revision);
