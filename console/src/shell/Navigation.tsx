import type { ReactNode } from "react";
import { Link, NavLink } from "react-router";

import { useWaitingCount } from "@/pages/approvals/waiting";
import { useMay } from "@/session/context";

import { SECTIONS } from "./sections";

export function Navigation(): ReactNode {
  const may = useMay();
  const waiting = useWaitingCount();
  return (
    <nav aria-label="Sections">
      {SECTIONS.map(({ heading = "", sections }) => {
        const allowed = sections.filter(({ needs }) => may(needs));
        return (
          <div key={heading} hidden={allowed.length === 0}>
            {heading && <p>{heading}</p>}
            {allowed.map(({ path, label, Icon }) => (
              <NavLink key={path} to={path} end={path === "/"}>
                <Icon />
                {label}
                {path === "/approvals" && waiting && <span className="badge warn">{waiting}</span>}
              </NavLink>
            ))}
          </div>
        );
      })}
    </nav>
  );
}

/** On a phone, where the sections are out of sight. */
export function WaitingLink(): ReactNode {
  const waiting = useWaitingCount();
  return (
    waiting && (
      <Link className="badge warn phone-only" to="/approvals">
        {waiting} waiting
      </Link>
    )
  );
}
