/** A sandbox's files and a volume's, behind one interface. */

import { type Call, type Schemas, address, answer, api } from "@/api/client";

export type FileInfo = Omit<Schemas["FileInfo"], "group">;

export interface Disk {
  id: string;
  /** Where browsing starts. */
  home: string;
  stat: (path: string) => Call<FileInfo>;
  list: (path: string) => Call<{ items: FileInfo[] }>;
  read: (path: string) => Call<ReadableStream<Uint8Array<ArrayBuffer>> | null>;
  write: (path: string, file: File) => Promise<unknown>;
  remove: (path: string) => Promise<unknown>;
  download: (route: "files" | "archive", path: string) => string;
}

export function sandboxDisk(sandbox: string): Disk {
  const at = (path: string) => ({ params: { path: { sandbox }, query: { path } } }) as const;
  return {
    id: sandbox,
    home: ".",
    stat: (path) => api.GET("/sandboxes/{sandbox}/stat", at(path)),
    list: (path) => api.GET("/sandboxes/{sandbox}/directory", at(path)),
    read: (path) => api.GET("/sandboxes/{sandbox}/files", { ...at(path), parseAs: "stream" }),
    write: (path, file) => api.PUT("/sandboxes/{sandbox}/files", { ...at(path), ...raw(file) }),
    remove: (path) => api.DELETE("/sandboxes/{sandbox}/files", at(path)),
    download: (route, path) => address(`/sandboxes/${sandbox}/${route}`, { path }),
  };
}

export function volumeDisk(volume: string): Disk {
  const at = (path: string) => ({ params: { path: { volume }, query: { path } } }) as const;
  const info = (entry: Schemas["VolumeEntry"]): FileInfo => ({
    ...entry,
    owner: String(entry.uid),
  });
  return {
    id: volume,
    home: "/",
    stat: async (path) => ({
      data: info(await answer(api.GET("/volumes/{volume}/stat", at(path)))),
    }),
    list: async (path) => {
      const { items } = await answer(api.GET("/volumes/{volume}/directory", at(path)));
      return { data: { items: items.map(info) } };
    },
    read: (path) => api.GET("/volumes/{volume}/files", { ...at(path), parseAs: "stream" }),
    write: (path, file) => api.PUT("/volumes/{volume}/files", { ...at(path), ...raw(file) }),
    remove: (path) => api.DELETE("/volumes/{volume}/files", at(path)),
    download: (route, path) => address(`/volumes/${volume}/${route}`, { path }),
  };
}

/** The schema calls raw bytes a string. This way the browser streams the file from its disk. */
function raw(file: File): {
  headers: Record<string, string>;
  body: string;
  bodySerializer: () => File;
} {
  return {
    headers: { "Content-Type": "application/octet-stream" },
    body: "",
    bodySerializer: () => file,
  };
}
