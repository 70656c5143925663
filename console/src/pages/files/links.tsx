import { Download } from "lucide-react";
import type { ReactNode } from "react";

import { visible } from "@/format";

import type { Disk, FileInfo } from "./disks";

export function linkTo(path: string): string {
  return `?${new URLSearchParams({ path })}`;
}

/** Made here, since the `path` that a guest reports for an entry could name any other file. */
export function within(folder: string, name: string): string {
  return `${folder.replace(/\/$/, "")}/${name}`;
}

interface Props {
  disk: Disk;
  file: FileInfo;
  labelled?: boolean;
}

/** A folder comes as a tar archive. */
export function DownloadLink({ disk, file, labelled }: Props): ReactNode {
  const [route, suffix] =
    file.kind === "directory" ? (["archive", ".tar"] as const) : (["files", ""] as const);
  const name = visible(file.name || "root") + suffix;
  return (
    ["file", "directory"].includes(file.kind) && (
      <a
        className={labelled ? "button" : "button quiet icon"}
        href={disk.download(route, file.path)}
        download={name}
        aria-label={`Download ${name}`}
      >
        <Download />
        {labelled && "Download"}
      </a>
    )
  );
}
