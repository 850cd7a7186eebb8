package keeper

import (
	"encoding/json"
	"os"
	"strings"
)

// RuntimeError returns the error that crun or runc wrote with
// `--log FILE --log-format json`, or "" if there is none.
func RuntimeError(logFile string) string {
	data, _ := os.ReadFile(logFile)
	var last string
	for line := range strings.Lines(string(data)) {
		var entry struct{ Level, Msg string }
		if json.Unmarshal([]byte(line), &entry) == nil && (entry.Level == "error" || entry.Level == "fatal") {
			last = entry.Msg
		}
	}
	// runc leads up to the cause through each of its layers.
	for _, layer := range []string{
		"runc create failed: ", "exec failed: ", "unable to start container process: ", "error during container init: ",
	} {
		last = strings.TrimPrefix(last, layer)
	}
	return strings.TrimSpace(last)
}
