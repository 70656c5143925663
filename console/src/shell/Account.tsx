import { LogOut, Moon, Sun } from "lucide-react";
import type { ReactNode } from "react";
import { useNavigate } from "react-router";

import { api } from "@/api/client";
import { useAction } from "@/api/queries";
import { useMe } from "@/session/context";
import { ActionButton } from "@/ui/ActionButton";
import { Actor } from "@/ui/Actor";
import { toastError } from "@/ui/Toasts";

import { chooseTheme, useTheme } from "./theme";

export function useTeamSwitch(): (team: string) => void {
  const navigate = useNavigate();
  const change = useAction(async (team: string) => {
    await api.PATCH("/session", { body: { team } });
    await navigate("/");
  }, toastError);
  return change.mutate;
}

export function TeamPicker(): ReactNode {
  const { team, teams } = useMe();
  const switchTo = useTeamSwitch();
  const names = new Set([...teams.map(({ name }) => name), team.name]);
  return (
    <select aria-label="Team" value={team.name} onChange={(event) => switchTo(event.target.value)}>
      {[...names].map((name) => (
        <option key={name}>{name}</option>
      ))}
    </select>
  );
}

export function Account(): ReactNode {
  const me = useMe();
  const other = useTheme() === "dark" ? "light" : "dark";
  return (
    <div className="account">
      <div>
        <Actor actor={me.actor} />
        <small>{me.operator ? "operator" : me.role}</small>
      </div>
      <button
        className="quiet icon"
        aria-label={`Use the ${other} theme`}
        title={`Use the ${other} theme`}
        onClick={() => chooseTheme(other)}
      >
        {other === "dark" ? <Moon /> : <Sun />}
      </button>
      <ActionButton look="icon" Icon={LogOut} label="Sign out" act={() => api.DELETE("/session")} />
    </div>
  );
}
