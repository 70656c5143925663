import { Menu, X } from "lucide-react";
import { type ReactNode, useState } from "react";
import { Link, Outlet, useLocation } from "react-router";

import { useLiveUpdates } from "@/api/live";
import { Boundary } from "@/ui/Boundary";

import { Account, TeamPicker } from "./Account";
import logo from "./logo.svg";
import { Navigation, WaitingLink } from "./Navigation";

export function Shell(): ReactNode {
  const connected = useLiveUpdates();
  const { key, pathname } = useLocation();
  // On a phone the menu covers the page, so going anywhere closes it.
  const [openAt, setOpenAt] = useState<string>();
  const open = openAt === key;
  return (
    <div className="shell">
      <a className="skip button" href="#main">
        Skip to content
      </a>
      <header className={open ? "sidebar open" : "sidebar"}>
        <div className="brand">
          <Link to="/">
            <img src={logo} alt="" width={22} height={22} />
            Berth
          </Link>
          <WaitingLink />
          <button
            className="quiet icon phone-only"
            aria-label="Menu"
            aria-expanded={open}
            onClick={() => setOpenAt(open ? undefined : key)}
          >
            {open ? <X /> : <Menu />}
          </button>
        </div>
        <div className="drawer">
          <TeamPicker />
          <Navigation />
          <Account />
        </div>
      </header>
      <main id="main" tabIndex={-1}>
        {!connected && (
          <p className="note warn" role="status">
            Live updates have stopped, so this may be out of date. Trying again.
          </p>
        )}
        <Boundary at={pathname}>
          <Outlet />
        </Boundary>
      </main>
    </div>
  );
}
