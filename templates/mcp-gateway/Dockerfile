FROM base

COPY --chmod=755 mcp_gateway.py /usr/local/bin/mcp-gateway
