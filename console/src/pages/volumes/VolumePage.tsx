import type { ReactNode } from "react";
import { useParams } from "react-router";

import { api } from "@/api/client";
import { useRead } from "@/api/queries";
import { mebibytes } from "@/format";
import { volumeDisk } from "@/pages/files/disks";
import { FileBrowser } from "@/pages/files/FileBrowser";
import { Page } from "@/ui/Page";
import { Loaded } from "@/ui/states";

export function VolumePage(): ReactNode {
  const { volume = "" } = useParams();
  const found = useRead(["volume", volume], () =>
    api.GET("/volumes/{volume}", { params: { path: { volume } } }),
  );
  return (
    <Loaded query={found}>
      {({ id, name, size_mib }) => (
        <Page title={name} about={`A volume of up to ${mebibytes(size_mib)}.`}>
          <FileBrowser disk={volumeDisk(id)} />
        </Page>
      )}
    </Loaded>
  );
}
