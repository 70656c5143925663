import { type ReactNode, useState } from "react";
import { Link } from "react-router";

import { api } from "@/api/client";
import { type Listing, useList } from "@/api/queries";
import { clock, day, moment, visible } from "@/format";
import { describe } from "@/trail/describe";
import { type Row, field } from "@/trail/detail";
import { RemedyOffer } from "@/trail/RemedyOffer";
import { RowFacts } from "@/trail/RowFacts";
import { Actor } from "@/ui/Actor";
import { Badge } from "@/ui/Badge";
import { Dialog } from "@/ui/Dialog";
import { Card } from "@/ui/Page";
import { SandboxLink } from "@/ui/SandboxLink";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";

const RECENT_ROWS = 6;
const SUMMARY_CHARS = 200;

export type TrailFilter = Partial<
  Record<"sandbox" | "kind" | "actor" | "outcome" | "since" | "until", string>
>;

export function useRows(filter: TrailFilter, limit: number): Listing<Row> {
  return useList(["audit", filter, limit], (next) => {
    const query = { ...filter, limit, newest_first: true, cursor: next ? Number(next) : undefined };
    return api.GET("/audit", { params: { query } });
  });
}

export function TrailTable({ list, empty }: { list: Listing<Row>; empty: ReactNode }): ReactNode {
  const [opened, setOpened] = useState<Row>();
  const columns: Column<Row>[] = [
    { head: "Time", cell: (row) => <Stamp at={row.time} /> },
    {
      head: "Event",
      kind: "wide",
      cell: (row) => <Summary row={row} onClick={() => setOpened(row)} />,
    },
    {
      head: "Sandbox",
      kind: "minor",
      cell: ({ sandbox, seq }) => sandbox && <SandboxLink id={sandbox} seq={seq} />,
    },
    { head: "Actor", kind: "minor", cell: (row) => <Actor actor={row.actor} /> },
    { head: "Outcome", cell: (row) => <Badge>{row.outcome}</Badge> },
  ];
  return (
    <>
      <Table list={list} columns={columns} rowKey={(row) => row.seq} empty={empty} />
      {opened && (
        <Dialog title={opened.kind} onClose={() => setOpened(undefined)}>
          <div className="stack">
            <RowFacts row={opened} />
            {opened.outcome === "denied" && field(opened, "reason") && <RemedyOffer row={opened} />}
            <div className="row end">
              {opened.sandbox && <SandboxLink id={opened.sandbox} seq={opened.seq} />}
              <button onClick={() => setOpened(undefined)}>Close</button>
            </div>
          </div>
        </Dialog>
      )}
    </>
  );
}

/** The last few rows that match, with a link to the rest. */
export function TrailCard(props: { title: string; filter: TrailFilter; none: string }): ReactNode {
  const { title, filter, none } = props;
  const rows = useRows(filter, RECENT_ROWS);
  return (
    <Card title={title} actions={<Link to={`/audit?${new URLSearchParams(filter)}`}>See all</Link>}>
      <TrailTable list={{ ...rows, more: undefined }} empty={<Empty title={none} />} />
    </Card>
  );
}

function Stamp({ at }: { at: string }): ReactNode {
  return (
    <time className="muted" dateTime={at} title={moment(at)}>
      {day(at) === day(Date.now()) ? clock(at) : `${day(at)} ${clock(at)}`}
    </time>
  );
}

function Summary({ row, onClick }: { row: Row; onClick: () => void }): ReactNode {
  const { verb, subject, prose } = describe(row);
  const method = verb === field(row, "method") ? `${verb} ` : "";
  return (
    <button className="summary" onClick={onClick}>
      <span>{visible(row.kind)}</span>{" "}
      <bdi className={prose ? "muted" : "muted mono"}>
        {visible(method + subject.slice(0, SUMMARY_CHARS))}
      </bdi>
    </button>
  );
}
