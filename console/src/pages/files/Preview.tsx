import type { ReactNode } from "react";

import { answer } from "@/api/client";
import { ON_DEMAND, useRead } from "@/api/queries";
import { bytes } from "@/format";
import { Empty, Loaded } from "@/ui/states";
import { Block } from "@/ui/Text";

import type { Disk, FileInfo } from "./disks";

const PREVIEW_BYTES = 256 << 10;

interface Start {
  text: string;
  cut: boolean;
}

/** The start of a file, always as text, whatever its name says. */
export function Preview({ disk, file }: { disk: Disk; file: FileInfo }): ReactNode {
  const enabled = file.kind === "file";
  const start = useRead(["preview", disk.id, file.path], () => readStart(disk, file.path), {
    ...ON_DEMAND,
    enabled,
  });
  if (!enabled) return <Empty title="This is not a regular file" />;
  return (
    <Loaded query={start}>
      {({ text, cut }) =>
        text === "" || text.includes("\0") ? (
          <Empty title={text ? `A binary file of ${bytes(file.size)}` : "This file is empty"} />
        ) : (
          <div className="preview">
            {cut && <p className="note plain">These are the first {bytes(PREVIEW_BYTES)}.</p>}
            <Block label="Content">{text}</Block>
          </div>
        )
      }
    </Loaded>
  );
}

/** Stops by itself, since the size that a guest reports may be a lie. */
async function readStart(disk: Disk, path: string): Promise<{ data: Start }> {
  const reader = (await answer(disk.read(path)))?.getReader();
  const chunks: Uint8Array<ArrayBuffer>[] = [];
  let length = 0;
  while (reader && length <= PREVIEW_BYTES) {
    const { value } = await reader.read();
    if (!value) break;
    chunks.push(value);
    length += value.length;
  }
  await reader?.cancel();
  const text = await new Blob(chunks).slice(0, PREVIEW_BYTES).text();
  return { data: { text, cut: length > PREVIEW_BYTES } };
}
