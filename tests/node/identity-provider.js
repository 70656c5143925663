// An OpenID Connect provider on loopback, for the end-to-end tests of signing in.
//
//   node identity-provider.js FILE
//
// It prints its issuer, and ends when its input closes. FILE is read at each use, and holds
// {"redirect_uri": ..., "client_secret": ..., "accounts": {LOGIN: CLAIMS}}. Any password will do.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import process from "node:process";

import Provider from "oidc-provider";

const settings = () => JSON.parse(readFileSync(process.argv[2], "utf8"));

function createProvider(issuer) {
  const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  const { client_secret, redirect_uri } = settings();
  return new Provider(issuer, {
    clients: [{ client_id: "berth", client_secret, redirect_uris: [redirect_uri] }],
    claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
    cookies: { keys: [randomUUID()] },
    jwks: { keys: [privateKey.export({ format: "jwk" })] },
    pkce: { required: () => true },
    findAccount: (_context, sub) => ({
      accountId: sub,
      claims: () => ({ sub, ...settings().accounts[sub] }),
    }),
  });
}

const issuer = () => `http://127.0.0.1:${server.address().port}`;
let handle;
const server = createServer((request, response) => {
  // Not at the start, since the client's address is known only once it knows ours.
  handle ??= createProvider(issuer()).callback();
  handle(request, response);
});
server.listen(0, "127.0.0.1", () => process.stdout.write(`${issuer()}\n`));
process.stdin.on("end", () => process.exit()).resume();
