/**
 * Joins noVNC to the VNC server in a sandbox. The client is our own copy, so the guest sends only
 * pixels. It gets no clipboard and no title.
 */

import RFB from "@novnc/novnc";

import { address, answer, api } from "@/api/client";

/** Where `desktop share` listens. */
const VNC_PORT = 49996;

/** Starts the desktop and its VNC server, unless they run. */
export async function shareScreen(sandbox: string): Promise<void> {
  const body = { argv: ["desktop", "share"] };
  const call = api.POST("/sandboxes/{sandbox}/exec", { params: { path: { sandbox } }, body });
  const { exit_code, stderr } = await answer(call);
  if (exit_code !== 0) {
    throw new Error(`the desktop did not start: ${stderr.slice(0, 500)}`);
  }
}

/** It starts out watching. */
export function openScreen(element: HTMLElement, sandbox: string): RFB {
  const path = address(`/sandboxes/${sandbox}/ports/${VNC_PORT}/tunnel`, {});
  const screen = new RFB(element, new URL(path, window.location.href).href.replace(/^http/, "ws"));
  screen.viewOnly = true;
  screen.scaleViewport = true;
  screen.background = "none";
  // Berth has checked who this is, so a server that asks for a password is not ours.
  screen.addEventListener("credentialsrequired", () => screen.disconnect());
  return screen;
}
