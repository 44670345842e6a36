-- A store as format 1 wrote it. Every later release must open this, so never edit it.
CREATE TABLE hostler_ledger (
    id INTEGER NOT NULL, format INTEGER NOT NULL, revision BIGINT NOT NULL, document TEXT NOT NULL, PRIMARY KEY (id)
);
INSERT INTO hostler_ledger VALUES (1, 1, 7, '{"records":[{"local_id":"M","identity":"old","weights":"w","ids":["M","M-2"],"holders":["a"],"leavers":["b"],"disabled":true,"home":"a"}],"drained":["c"]}');
