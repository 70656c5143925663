FROM base

COPY requirements.txt /opt/berth/
# As the user, who can then upgrade or remove any of it.
USER user
RUN pip install --no-cache-dir --requirement /opt/berth/requirements.txt

# Deno runs JavaScript and TypeScript, and has a Jupyter kernel built in.
RUN npm install --prefix /tmp/deno --cache /tmp/deno/cache --ignore-scripts deno@2.9.6 \
    && mv /tmp/deno/node_modules/@deno/linux-x64-glibc/deno /usr/local/bin/ \
    && rm -r /tmp/deno

USER root
COPY interpreter /opt/berth/interpreter
COPY berth_cells.py serve.sh /opt/berth/
# Programs written for E2B open contexts there.
RUN chmod 755 /root

USER user
WORKDIR /home/user
HEALTHCHECK CMD ["curl", "--fail", "--silent", "http://127.0.0.1:49999/health"]
CMD ["sh", "/opt/berth/serve.sh"]
