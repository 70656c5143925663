import type { ReactNode } from "react";
import { Link } from "react-router";

import { useRead } from "@/api/queries";
import { visible } from "@/format";
import { useParameter } from "@/ui/filters";
import { Loaded } from "@/ui/states";

import { Directory } from "./Directory";
import type { Disk } from "./disks";
import { DownloadLink, linkTo } from "./links";
import { Preview } from "./Preview";
import { Upload } from "./Upload";

export function FileBrowser({ disk }: { disk: Disk }): ReactNode {
  const [path] = useParameter("path");
  const found = useRead(["stat", disk.id, path], () => disk.stat(path || disk.home), {});
  const file = found.data;
  return (
    <>
      <div className="toolbar">
        <Crumbs path={file?.path ?? path} />
        <span className="spacer" />
        {file?.kind === "directory" && <Upload disk={disk} folder={file.path} />}
        {file && <DownloadLink disk={disk} file={file} labelled />}
      </div>
      <div className="card">
        <Loaded query={found}>
          {(entry) =>
            entry.kind === "directory" ? (
              <Directory key={entry.path} disk={disk} path={entry.path} />
            ) : (
              <Preview disk={disk} file={entry} />
            )
          }
        </Loaded>
      </div>
    </>
  );
}

function Crumbs({ path }: { path: string }): ReactNode {
  const names = path.split("/").filter(Boolean);
  return (
    <nav className="crumbs" aria-label="Path">
      <Link to={linkTo("/")} aria-label="The root folder">
        /
      </Link>
      {names.map((name, index) => (
        <Link key={index} to={linkTo(`/${names.slice(0, index + 1).join("/")}`)}>
          {visible(name)}
        </Link>
      ))}
    </nav>
  );
}
