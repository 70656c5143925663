/** Joins xterm.js to a shell in a sandbox. It gets no clipboard, no links and no title. */

import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";

import { address } from "@/api/client";
import { sentence } from "@/format";

const FONT = '"JetBrains Mono", monospace';
const FONT_PIXELS = 13;
const SCROLLBACK_LINES = 5000;
/** Under the server's limit on a message. */
const INPUT_BYTES = 1 << 16;
/** A browser cannot slow a WebSocket down, so output beyond this backlog is skipped. */
const BACKLOG_BYTES = 4 << 20;
const SKIPPED = "\r\n[some output was skipped]\r\n";

type Farewell = { type: "exit"; exit_code: number } | { type: "error"; message: string };

/** Gives the function that closes it. */
export function openTerminal(
  element: HTMLElement,
  sandbox: string,
  onEnd: (why: string) => void,
): () => void {
  const closed = new AbortController();
  // Cells are measured once, so the font must be there first.
  void Promise.allSettled([document.fonts.load(`${FONT_PIXELS}px ${FONT}`)]).then(() => {
    if (!closed.signal.aborted) {
      connect(draw(element, closed.signal), sandbox, onEnd, closed.signal);
    }
  });
  return () => closed.abort();
}

function draw(element: HTMLElement, closed: AbortSignal): Terminal {
  const terminal = new Terminal({
    fontFamily: FONT,
    fontSize: FONT_PIXELS,
    lineHeight: 1.15,
    scrollback: SCROLLBACK_LINES,
    minimumContrastRatio: 4.5,
    theme: { background: "#0d1114", foreground: "#dbe2e6" },
    linkHandler: { activate: () => undefined },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(element);
  terminal.attachCustomKeyEventHandler((event) => {
    const leaves = event.shiftKey && event.key === "Escape";
    if (leaves) {
      event.preventDefault();
      document.querySelector<HTMLElement>(".tabs [aria-current]")?.focus();
    }
    return !leaves;
  });
  fit.fit();
  terminal.focus();
  const resizes = new ResizeObserver(() => {
    if (element.clientWidth > 0) fit.fit();
  });
  resizes.observe(element);
  closed.addEventListener("abort", () => {
    resizes.disconnect();
    terminal.dispose();
  });
  return terminal;
}

function connect(
  terminal: Terminal,
  sandbox: string,
  onEnd: (why: string) => void,
  closed: AbortSignal,
): void {
  const size = { cols: String(terminal.cols), rows: String(terminal.rows) };
  const url = new URL(address(`/sandboxes/${sandbox}/terminal`, size), window.location.href);
  const socket = new WebSocket(url.href.replace(/^http/, "ws"));
  socket.binaryType = "arraybuffer";
  closed.addEventListener("abort", () => socket.close());

  const opened = new Promise((resolve) => socket.addEventListener("open", resolve));
  const send = (message: string | Uint8Array): void => void opened.then(() => socket.send(message));
  terminal.onResize(({ cols, rows }) => send(JSON.stringify({ type: "resize", cols, rows })));
  terminal.onBinary((text) => send(Uint8Array.from(text, (byte) => byte.charCodeAt(0))));
  terminal.onData((text) => {
    const bytes = new TextEncoder().encode(text);
    for (let start = 0; start < bytes.length; start += INPUT_BYTES) {
      send(bytes.subarray(start, start + INPUT_BYTES));
    }
  });

  const show = writer(terminal);
  let why = "The connection to the terminal was lost.";
  const receive = ({ data }: MessageEvent<ArrayBuffer | string>): void => {
    if (typeof data !== "string") {
      show(new Uint8Array(data));
      return;
    }
    const last = JSON.parse(data) as Farewell;
    why =
      last.type === "exit"
        ? `The shell exited with status ${last.exit_code}.`
        : sentence(last.message);
  };
  socket.addEventListener("message", receive, { signal: closed });
  socket.addEventListener("close", () => onEnd(why), { signal: closed });
}

function writer(terminal: Terminal): (output: Uint8Array) => void {
  let backlog = 0;
  let skipping = false;
  return (output) => {
    if (backlog > BACKLOG_BYTES) {
      if (!skipping) terminal.write(SKIPPED);
      skipping = true;
      return;
    }
    skipping = false;
    backlog += output.length;
    terminal.write(output, () => (backlog -= output.length));
  };
}
