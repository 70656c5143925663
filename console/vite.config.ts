import { defineConfig } from "vite";

const server = process.env.BERTH_URL ?? "http://127.0.0.1:7070";

export default defineConfig({
  base: "/console/",
  resolve: { tsconfigPaths: true },
  // The server puts a fresh nonce in its place.
  html: { cspNonce: "BERTH_NONCE" },
  // The content security policy allows no `data:` URL but for images.
  build: {
    assetsInlineLimit: 0,
    // Libraries mark themselves "use client", which means nothing without a React server.
    rolldownOptions: { checks: { moduleLevelDirective: false } },
  },
  server: { proxy: { "/berth": { target: server, ws: true } } },
});
