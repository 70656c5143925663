import { QueryClientProvider } from "@tanstack/react-query";
import { createRoot } from "react-dom/client";
import { BrowserRouter } from "react-router";

import { queryClient } from "@/api/queries";
import { Views } from "@/Views";
import { BASE, takeSignInCode } from "@/session/location";
import { SessionGate } from "@/session/SessionGate";
import { startTheme } from "@/shell/theme";
import { Toasts } from "@/ui/Toasts";
import "@/styles/index.css";

startTheme();
const code = takeSignInCode();
const root = document.getElementById("root");
if (root) {
  createRoot(root).render(
    <QueryClientProvider client={queryClient}>
      <BrowserRouter basename={BASE}>
        <SessionGate code={code}>
          <Views />
        </SessionGate>
        <Toasts />
      </BrowserRouter>
    </QueryClientProvider>,
  );
}
