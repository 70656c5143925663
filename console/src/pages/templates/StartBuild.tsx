import { Plus } from "lucide-react";
import type { ReactNode } from "react";
import { useNavigate } from "react-router";

import { answer, api } from "@/api/client";
import { Field, Lines, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";

export function buildPath(id: string): string {
  return `/templates/builds/${encodeURIComponent(id)}`;
}

export function StartBuild(): ReactNode {
  const navigate = useNavigate();
  const start = async (values: Values): Promise<void> => {
    const body = { name: values.text("name"), dockerfile: values.raw("dockerfile") };
    const { id } = await answer(api.POST("/builds", { body }));
    await navigate(buildPath(id));
  };
  return (
    <FormButton
      look="primary"
      Icon={Plus}
      label="Build a template"
      title="Build a template"
      submit="Build"
      act={start}
    >
      <Field label="Name" name="name" placeholder="NAME or NAME:TAG" required />
      <Lines
        label="Dockerfile"
        name="dockerfile"
        className="mono"
        rows={8}
        defaultValue={"FROM base\nRUN "}
        hint="To COPY files in, use `berth template build NAME DIR`."
        required
      />
    </FormButton>
  );
}
