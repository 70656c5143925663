import type { ReactNode } from "react";

import { visible } from "@/format";

interface Props {
  title: string;
  /** Beside the title. */
  badge?: ReactNode;
  /** Below the title. */
  about?: ReactNode;
  actions?: ReactNode;
  children: ReactNode;
}

export function Page({ title, badge, about, actions, children }: Props): ReactNode {
  return (
    <>
      <title>{`${visible(title)} · Berth`}</title>
      <div className="page-head">
        <div className="row">
          <h1>{visible(title)}</h1>
          {badge}
        </div>
        {actions && <div className="row">{actions}</div>}
        {about && <div className="about">{about}</div>}
      </div>
      {children}
    </>
  );
}

export function Card({ title, actions, children }: Omit<Props, "badge" | "about">): ReactNode {
  return (
    <section className="card">
      <div className="card-head">
        <h2>{visible(title)}</h2>
        {actions && <div className="row">{actions}</div>}
      </div>
      {children}
    </section>
  );
}

export function Facts({ facts }: { facts: [string, ReactNode][] }): ReactNode {
  return (
    <dl className="facts">
      {facts.map(([name, value], index) => (
        <div key={index}>
          <dt>{visible(name)}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}
