import { Check, Copy } from "lucide-react";
import { type ReactNode, useState } from "react";

import { Block } from "./Text";
import { toast } from "./Toasts";

const COPIED_MS = 1500;

/** Something to paste elsewhere. */
export function Code({ text }: { text: string }): ReactNode {
  const [copied, setCopied] = useState(false);
  const copy = async (): Promise<void> => {
    try {
      await navigator.clipboard.writeText(text);
      setCopied(true);
      setTimeout(() => setCopied(false), COPIED_MS);
    } catch {
      toast("This browser will not copy here; select the text instead.", "bad");
    }
  };
  return (
    <div className="code">
      <Block label="Text to copy">{text}</Block>
      <button type="button" className="quiet icon" aria-label="Copy" onClick={() => void copy()}>
        {copied ? <Check /> : <Copy />}
      </button>
    </div>
  );
}
