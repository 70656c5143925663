import { Upload as UploadIcon } from "lucide-react";
import { type ReactNode, useRef, useState } from "react";

import { answer } from "@/api/client";
import { useAction } from "@/api/queries";
import { plural } from "@/format";
import { Button } from "@/ui/ActionButton";
import { FormDialog } from "@/ui/FormButton";
import { Chips } from "@/ui/Text";
import { toast, toastError } from "@/ui/Toasts";

import type { Disk } from "./disks";
import { within } from "./links";

export function Upload({ disk, folder }: { disk: Disk; folder: string }): ReactNode {
  const picker = useRef<HTMLInputElement>(null);
  const [clash, setClash] = useState<{ files: File[]; taken: string[] }>();
  const send = async (files: File[]): Promise<void> => {
    for (const file of files) {
      await disk.write(within(folder, file.name), file);
    }
    toast(`Uploaded ${plural(files.length, "file")}.`);
  };
  const upload = useAction(async (files: File[]) => {
    const { items } = await answer(disk.list(folder));
    const present = new Set(items.map(({ name }) => name));
    const taken = files.map(({ name }) => name).filter((name) => present.has(name));
    if (taken.length > 0) {
      setClash({ files, taken });
    } else {
      await send(files);
    }
  }, toastError);
  return (
    <>
      <input
        ref={picker}
        type="file"
        multiple
        hidden
        onChange={({ target }) => {
          upload.mutate([...(target.files ?? [])]);
          target.value = "";
        }}
      />
      <Button
        Icon={UploadIcon}
        label={upload.isPending ? "Uploading…" : "Upload"}
        disabled={upload.isPending}
        onClick={() => picker.current?.click()}
      />
      {clash && (
        <FormDialog
          title={`Replace ${plural(clash.taken.length, "file")}?`}
          submit="Replace"
          destroys
          act={() => send(clash.files)}
          onClose={() => setClash(undefined)}
        >
          <Chips words={clash.taken} />
        </FormDialog>
      )}
    </>
  );
}
