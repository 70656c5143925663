import type { ReactNode } from "react";
import { useSearchParams } from "react-router";

import { address } from "@/api/client";
import { ExportButton } from "@/ui/ExportButton";
import { Field, Values } from "@/ui/fields";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";

import { Chain } from "./Chain";
import { type TrailFilter, TrailTable, useRows } from "./TrailTable";

const PAGE_ROWS = 50;
const WORDS = [
  { name: "kind", label: "Kind", placeholder: "egress" },
  { name: "outcome", label: "Outcome", placeholder: "denied" },
  { name: "sandbox", label: "Sandbox", placeholder: "ID or name" },
  { name: "actor", label: "Actor", placeholder: "person:ada" },
] as const;
const TIMES = [
  { name: "since", label: "From" },
  { name: "until", label: "Until" },
] as const;

export function AuditPage(): ReactNode {
  const [parameters, setParameters] = useSearchParams();
  const filter: TrailFilter = Object.fromEntries(
    [...WORDS, ...TIMES].map(({ name }) => [name, parameters.get(name) ?? undefined]),
  );
  const rows = useRows(filter, PAGE_ROWS);
  const exports = ["csv", "jsonl"].map((format) => (
    <ExportButton
      key={format}
      label={format.toUpperCase()}
      href={address("/audit/export", { ...filter, format })}
      file={`audit.${format}`}
    />
  ));
  return (
    <Page
      title="Audit"
      about="All that the team's sandboxes, keys and people did, in one chain."
      actions={exports}
    >
      <Chain />
      <form
        key={parameters.toString()}
        className="filters"
        onSubmit={(event) => {
          event.preventDefault();
          setParameters(read(new Values(event.currentTarget)));
        }}
      >
        {WORDS.map((word) => (
          <Field key={word.name} {...word} defaultValue={filter[word.name]} />
        ))}
        {TIMES.map((time) => (
          <Field
            key={time.name}
            {...time}
            type="datetime-local"
            defaultValue={local(filter[time.name])}
          />
        ))}
        <div className="row">
          <button>Filter</button>
          {parameters.size > 0 && (
            <button type="button" className="quiet" onClick={() => setParameters({})}>
              Clear
            </button>
          )}
        </div>
      </form>
      <div className="card">
        <TrailTable list={rows} empty={<Empty title="No row matches" />} />
      </div>
    </Page>
  );
}

function read(values: Values): [string, string][] {
  const given = ({ name }: { name: string }): boolean => values.text(name) !== "";
  return [
    ...WORDS.filter(given).map(({ name }): [string, string] => [name, values.text(name)]),
    ...TIMES.filter(given).map(({ name }): [string, string] => [
      name,
      new Date(values.text(name)).toISOString(),
    ]),
  ];
}

/** What a `datetime-local` input takes: the time on the reader's own clock. */
function local(time = ""): string | undefined {
  const date = new Date(time);
  date.setMinutes(date.getMinutes() - date.getTimezoneOffset());
  return Number.isNaN(date.getTime()) ? undefined : date.toISOString().slice(0, 16);
}
