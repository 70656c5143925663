import { File, Folder } from "lucide-react";
import { type ReactNode, useState } from "react";
import { Link } from "react-router";

import { useList } from "@/api/queries";
import { bytes } from "@/format";
import { RemoveButton } from "@/ui/FormButton";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import type { Disk, FileInfo } from "./disks";
import { DownloadLink, linkTo, within } from "./links";

/** The server gives a whole folder at once, which may be more than a page can draw. */
const PAGE_ROWS = 200;

const isFolder = (file: FileInfo): boolean => file.kind === "directory";

export function Directory({ disk, path }: { disk: Disk; path: string }): ReactNode {
  const [shown, setShown] = useState(PAGE_ROWS);
  const listing = useList(["directory", disk.id, path], () => disk.list(path), {});
  const data = listing.data
    ?.toSorted((a, b) => Number(isFolder(b)) - Number(isFolder(a)) || a.name.localeCompare(b.name))
    .slice(0, shown)
    .map((file) => ({ ...file, path: within(path, file.name) }));
  const more = (listing.data?.length ?? 0) > shown ? () => setShown(shown + PAGE_ROWS) : undefined;
  const columns: Column<FileInfo>[] = [
    { head: "Name", kind: "wide", cell: (file) => <Name file={file} /> },
    { head: "Size", kind: "number", cell: (file) => !isFolder(file) && bytes(file.size) },
    {
      head: "Mode",
      kind: "minor",
      cell: ({ mode }) => <span className="mono">{mode.toString(8)}</span>,
    },
    { head: "Owner", kind: "minor", cell: ({ owner }) => <Text>{owner}</Text> },
    { head: "Modified", kind: "minor", cell: (file) => <Time at={file.modified_at} /> },
    {
      head: "Actions",
      kind: "actions",
      cell: (file) => (
        <>
          <DownloadLink disk={disk} file={file} />
          <RemoveButton name={file.name} act={() => disk.remove(file.path)}>
            <Text mono>{file.path}</Text>
            {isFolder(file)
              ? "It is lost for good, with all that is in it."
              : "It is lost for good."}
          </RemoveButton>
        </>
      ),
    },
  ];
  const empty = <Empty title="This folder is empty" />;
  return (
    <Table
      list={{ ...listing, data, more }}
      columns={columns}
      rowKey={({ name }) => name}
      empty={empty}
    />
  );
}

function Name({ file }: { file: FileInfo }): ReactNode {
  return (
    <Link className="name" to={linkTo(file.path)}>
      {isFolder(file) ? <Folder className="folder" /> : <File />}
      <Text>{file.symlink_target ? `${file.name} → ${file.symlink_target}` : file.name}</Text>
    </Link>
  );
}
