CREATE TABLE users (id serial PRIMARY KEY, name text, password_hash text);
INSERT INTO users (name, password_hash) VALUES ('Ada', 'hash-1');
CREATE TABLE orders (id int PRIMARY KEY, region text);
INSERT INTO orders VALUES (1, 'US'), (2, 'EU');
CREATE TABLE sessions (token text);
CREATE TABLE notes (id serial PRIMARY KEY, body text);
CREATE FUNCTION answer() RETURNS int LANGUAGE sql AS 'SELECT 42';
