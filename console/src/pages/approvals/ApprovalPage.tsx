import type { ReactNode } from "react";
import { useParams } from "react-router";

import { Page } from "@/ui/Page";

import { ApprovalById } from "./ApprovalCard";

export function ApprovalPage(): ReactNode {
  const { approval = "" } = useParams();
  return (
    <Page title="Held request">
      <ApprovalById id={approval} />
    </Page>
  );
}
