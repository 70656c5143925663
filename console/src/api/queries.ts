/** Reading, paging and acting, with one cache. */

import {
  MutationCache,
  QueryCache,
  QueryClient,
  type QueryKey,
  type UseMutationResult,
  type UseQueryResult,
  useInfiniteQuery,
  useMutation,
  useQuery,
} from "@tanstack/react-query";

import { ApiError, type Call, answer, hasCode } from "./client";

export const SESSION_KEY = ["session"];

/** When a view is read again, besides when it opens. */
export const LIVE = { meta: { live: true }, refetchInterval: 10_000 };
export const POLLED = { refetchInterval: 3000 };
/** For reads that the audit trail records, or that make the sandbox work. */
export const ON_DEMAND = { meta: { onDemand: true }, refetchOnWindowFocus: false, gcTime: 0 };

interface Options {
  meta?: Record<string, boolean>;
  enabled?: boolean;
  refetchInterval?: number;
  refetchOnWindowFocus?: boolean;
  gcTime?: number;
}

function noticeSignOut(error: Error): void {
  if (hasCode(error, "unauthenticated")) {
    queryClient.setQueryData(SESSION_KEY, null);
  }
}

export const queryClient = new QueryClient({
  queryCache: new QueryCache({ onError: noticeSignOut }),
  mutationCache: new MutationCache({ onError: noticeSignOut }),
  defaultOptions: {
    // The server is often on this very machine, whatever the browser thinks of its network.
    queries: {
      networkMode: "always",
      retry: (failures, error) =>
        failures < 1 && !(error instanceof ApiError && error.status < 500),
    },
    // Without `gcTime` a secret's value would stay in memory with its mutation.
    mutations: { networkMode: "always", gcTime: 0 },
  },
});

export function useRead<T>(
  queryKey: QueryKey,
  read: () => Call<T>,
  options: Options = LIVE,
): UseQueryResult<T> {
  return useQuery({ queryKey, queryFn: () => answer(read()), ...options });
}

export interface Listing<T> {
  data: T[] | undefined;
  error: Error | null;
  refetch: () => unknown;
  /** Absent on the last page. */
  more?: () => void;
}

export function useList<T>(
  queryKey: QueryKey,
  read: (cursor: string | undefined) => Call<{ items: T[]; next_cursor?: string | null }>,
  options: Options = LIVE,
): Listing<T> {
  const { data, error, refetch, hasNextPage, fetchNextPage } = useInfiniteQuery({
    queryKey,
    queryFn: ({ pageParam }) => answer(read(pageParam)),
    initialPageParam: undefined as string | undefined,
    getNextPageParam: (page) => page.next_cursor,
    ...options,
  });
  return {
    data: data?.pages.flatMap((page) => page.items),
    error,
    refetch,
    more: hasNextPage ? () => void fetchNextPage() : undefined,
  };
}

/** Whatever comes of it, the views are read again. */
export function useAction<Input = void>(
  act: (input: Input) => Promise<unknown>,
  onError?: (error: Error) => void,
): UseMutationResult<unknown, Error, Input> {
  return useMutation({
    mutationFn: act,
    onError,
    onSettled: () => {
      void queryClient.invalidateQueries({ predicate: (query) => !query.meta?.onDemand });
    },
  });
}
