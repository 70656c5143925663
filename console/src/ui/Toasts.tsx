import { X } from "lucide-react";
import { type ReactNode, useSyncExternalStore } from "react";

import { sentence } from "@/format";

import type { Tone } from "./Badge";
import { Text } from "./Text";

const SHOWN_MS = 6000;

interface Toast {
  message: string;
  tone: Tone;
}

let latest: Toast | null = null;
let listener = (): void => undefined;

function show(next: Toast | null): void {
  latest = next;
  listener();
}

/** A failure stays until it is dismissed or replaced. */
export function toast(message: string, tone: Tone = "plain"): void {
  const shown = { message, tone };
  show(shown);
  setTimeout(() => {
    if (latest === shown && tone !== "bad") {
      show(null);
    }
  }, SHOWN_MS);
}

export function toastError(error: Error): void {
  toast(sentence(error.message), "bad");
}

function subscribe(notify: () => void): () => void {
  listener = notify;
  return () => undefined;
}

export function Toasts(): ReactNode {
  const shown = useSyncExternalStore(subscribe, () => latest);
  return (
    <div className="toasts" role="status">
      {shown && (
        <div className={`note ${shown.tone}`}>
          <Text>{shown.message}</Text>
          <button className="quiet icon" aria-label="Dismiss" onClick={() => show(null)}>
            <X />
          </button>
        </div>
      )}
    </div>
  );
}
