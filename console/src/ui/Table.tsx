import type { ReactNode } from "react";

import type { Listing } from "@/api/queries";

import { Loaded } from "./states";

export interface Column<T> {
  head: string;
  cell: (row: T) => ReactNode;
  /** `minor` is left out on a phone, `wide` takes the spare room, and `actions` hides its heading. */
  kind?: "minor" | "number" | "minor number" | "wide" | "actions";
}

interface Props<T> {
  list: Listing<T>;
  columns: Column<T>[];
  rowKey: (row: T) => string | number;
  empty: ReactNode;
}

export function Table<T>({ list, columns, rowKey, empty }: Props<T>): ReactNode {
  return (
    <div className="table">
      <Loaded query={list}>
        {(rows) =>
          rows.length === 0 ? (
            empty
          ) : (
            <table>
              <thead>
                <tr>
                  {columns.map(({ head, kind }) => (
                    <th key={head} className={kind}>
                      <span>{head}</span>
                    </th>
                  ))}
                </tr>
              </thead>
              <tbody>
                {rows.map((row) => (
                  <tr key={rowKey(row)}>
                    {columns.map(({ head, kind, cell }) => (
                      <td key={head} className={kind}>
                        {cell(row)}
                      </td>
                    ))}
                  </tr>
                ))}
              </tbody>
            </table>
          )
        }
      </Loaded>
      <More more={list.more} />
    </div>
  );
}

export function More({ more, label }: { more?: () => void; label?: string }): ReactNode {
  return (
    more && (
      <button className="more quiet" onClick={more}>
        {label ?? "Show more"}
      </button>
    )
  );
}
