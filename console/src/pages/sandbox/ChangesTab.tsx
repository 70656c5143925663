import { RefreshCw } from "lucide-react";
import { type ReactNode, useState } from "react";

import { type Schemas, api } from "@/api/client";
import { ON_DEMAND, useRead } from "@/api/queries";
import { bytes, plural, shellWord, visible } from "@/format";
import { Button } from "@/ui/ActionButton";
import { Badge } from "@/ui/Badge";
import { Code } from "@/ui/Code";
import { Empty, Loaded } from "@/ui/states";
import { Text } from "@/ui/Text";

type FileChange = Schemas["Changes"]["files"][number];

/** With more, each starts folded. */
const OPEN_FILES = 20;
const OPEN_LINES = 400;
const SYMLINK = "120000";

export function ChangesTab({ sandbox }: { sandbox: Schemas["Sandbox"] }): ReactNode {
  const params = { path: { sandbox: sandbox.id } };
  const changes = useRead(
    ["changes", sandbox.id],
    () => api.GET("/sandboxes/{sandbox}/changes", { params }),
    ON_DEMAND,
  );
  return (
    <Loaded query={changes}>
      {({ id, files }) => (
        <>
          <div className="toolbar">
            <b>{plural(files.length, "file")} changed</b>
            <span className="spacer" />
            {files.length > 0 && (
              <Code
                text={["berth", "apply", sandbox.name ?? sandbox.id, "--id", id]
                  .map(shellWord)
                  .join(" ")}
              />
            )}
            <Button
              Icon={RefreshCw}
              label="Refresh"
              disabled={changes.isFetching}
              onClick={() => void changes.refetch()}
            />
          </div>
          {files.length === 0 && <Empty title="The workspace is as it was copied" />}
          {files.map((file) => (
            <Diff key={file.path} file={file} few={files.length <= OPEN_FILES} />
          ))}
        </>
      )}
    </Loaded>
  );
}

function Diff({ file, few }: { file: FileChange; few: boolean }): ReactNode {
  const { old_path: from, old_mode: before, mode, patch } = file;
  const [open, setOpen] = useState(few && file.additions + file.deletions <= OPEN_LINES);
  return (
    <details
      className="diff card"
      open={open}
      onToggle={(event) => setOpen(event.currentTarget.open)}
    >
      <summary>
        <Text mono>{from ? `${from} → ${file.path}` : file.path}</Text>
        <Badge>{file.status}</Badge>
        {before && mode && before !== mode && <Badge>{`mode ${before} → ${mode}`}</Badge>}
        {mode === SYMLINK && <Badge tone="warn">symlink</Badge>}
        {file.runs_later && <Badge tone="warn">runs later</Badge>}
        {file.refusal && <Badge tone="bad">will not be applied</Badge>}
        <span className="spacer" />
        <span className="mono muted">
          +{file.additions} −{file.deletions}
        </span>
      </summary>
      {file.runs_later && (
        <p className="note warn">
          <Text>{file.runs_later}</Text>
        </p>
      )}
      {file.refusal && (
        <p className="note bad">
          <Text>{file.refusal}</Text>
        </p>
      )}
      {open && patch == null && (
        <Empty title={`${file.binary ? "Binary" : "Too large to show"}: ${bytes(file.size)}`} />
      )}
      {open && patch && (
        <pre>
          {patch
            .replace(/\n$/, "")
            .split("\n")
            .map((line, index) => (
              <span key={index} data-sign={line.charAt(0)}>
                {visible(line, "\t")}
              </span>
            ))}
        </pre>
      )}
    </details>
  );
}
