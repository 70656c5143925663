import type { ReactNode } from "react";

import { moment } from "@/format";
import { Badge } from "@/ui/Badge";
import { Facts } from "@/ui/Page";
import { Block, Text } from "@/ui/Text";

import { type Row, asText, detailOf } from "./detail";

/** One row of the trail, with nothing left out. */
export function RowFacts({ row }: { row: Row }): ReactNode {
  const facts = Object.entries(detailOf(row)).map(([name, value]): [string, ReactNode] => {
    const text = asText(value);
    return [
      name,
      text.includes("\n") ? <Block label={name}>{text}</Block> : <Text mono>{text}</Text>,
    ];
  });
  return (
    <div className="record">
      <div className="row muted">
        <span className="mono">#{row.seq}</span>
        <Text mono>{row.kind}</Text>
        <Badge>{row.outcome}</Badge>
        <Text>{row.actor}</Text>
        <span>{moment(row.time)}</span>
      </div>
      <Facts facts={facts} />
    </div>
  );
}
