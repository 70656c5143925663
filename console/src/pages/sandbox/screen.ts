/**
 * Joins noVNC to the VNC server in a sandbox. The client is our own copy, so the guest sends only
 * pixels. It gets no clipboard and no title.
 */

import RFB from "@novnc/novnc";

import { address, answer, api } from "@/api/client";

/** Where `desktop share` listens. */
const VNC_PORT = 49996;

/** Starts the desktop and its VNC server, unless they run. Gives the password. */
export async function shareScreen(sandbox: string): Promise<string> {
  const body = { argv: ["desktop", "share"] };
  const call = api.POST("/sandboxes/{sandbox}/exec", { params: { path: { sandbox } }, body });
  const { exit_code, stdout, stderr } = await answer(call);
  if (exit_code !== 0) {
    throw new Error(`the desktop did not start: ${stderr.slice(0, 500)}`);
  }
  return stdout.trim();
}

/** It starts out watching. */
export function openScreen(element: HTMLElement, sandbox: string, password: string): RFB {
  const path = address(`/sandboxes/${sandbox}/ports/${VNC_PORT}/tunnel`, {});
  const url = new URL(path, window.location.href).href.replace(/^http/, "ws");
  const screen = new RFB(element, url, { credentials: { password } });
  screen.viewOnly = true;
  screen.scaleViewport = true;
  screen.background = "none";
  // A server that wants more than that is not ours, and noVNC would wait for ever.
  screen.addEventListener("credentialsrequired", () => screen.disconnect());
  return screen;
}
