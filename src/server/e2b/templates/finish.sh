# Lets `user` install programs, and gives it its home. Only directories are opened, since a change to a file copies it.
mkdir -p /usr/local/bin /code
find /usr/local /code -type d ! -perm 777 -exec chmod 777 {} +
find /home/user ! -user 1000 -exec chown -h 1000:1000 {} + 2>/dev/null || true
