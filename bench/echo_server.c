/* The least that passes for an MCP server on stdio, so that a gateway's own cost is what is measured. */
#include <stdio.h>
#include <string.h>

int main(void) {
    static char line[1 << 16];
    while (fgets(line, sizeof line, stdin)) {
        const char *id = strstr(line, "\"id\":");
        if (!id)
            continue;
        const char *result = "{\"content\":[{\"type\":\"text\",\"text\":\"pong\"}]}";
        if (strstr(line, "\"initialize\""))
            result = "{\"protocolVersion\":\"2025-11-25\",\"capabilities\":{\"tools\":{}},"
                     "\"serverInfo\":{\"name\":\"echo\",\"version\":\"1\"}}";
        printf("{\"jsonrpc\":\"2.0\",%.*s,\"result\":%s}\n", (int)strcspn(id, ",}"), id, result);
        fflush(stdout);
    }
}
