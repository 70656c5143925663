FROM base

COPY --chmod=755 . /opt/berth/docker/
RUN /opt/berth/docker/install.sh

HEALTHCHECK CMD ["curl", "--fail", "--silent", "--max-time", "120", "--unix-socket", "/run/docker.sock", "http://docker/_ping"]
CMD ["/opt/berth/docker/start.sh"]
