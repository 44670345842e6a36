-- The ledger-only store, as release 0185a14 wrote it. Every later release must open it, so never edit it.
CREATE TABLE public.hostler_ledger (
    id integer NOT NULL,
    format integer NOT NULL,
    revision bigint NOT NULL,
    document text NOT NULL
);
INSERT INTO public.hostler_ledger VALUES (1, 1, 5, '{"records":[{"local_id":"dev","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["dev"],"holders":["b"],"leavers":[],"disabled":false,"home":""},{"local_id":"off","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["off"],"holders":["b"],"leavers":[],"disabled":true,"home":""},{"local_id":"twin","identity":"c26cc652b59c93b1af9ed0964a470095","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["twin"],"holders":["b"],"leavers":[],"disabled":false,"home":""},{"local_id":"twin","identity":"3f0fdb09b425f6ffc9e69f7db13617ac","weights":"3045f6f9e6637219144f217fa3e4b729","ids":["twin-2"],"holders":["a"],"leavers":[],"disabled":false,"home":""}],"drained":["drained"]}');
ALTER TABLE ONLY public.hostler_ledger
    ADD CONSTRAINT hostler_ledger_pkey PRIMARY KEY (id);
