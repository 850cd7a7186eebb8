package plugin

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// scriptPattern matches what the Slurm plugin's job script prints, ahead of a container's log, as it
// starts a container or sees one end. The groups are the time, the act, the container and its exit code.
const scriptPattern = `^(\S+) (Running init container|Running in background|InitContainer|Container) ([a-z0-9-]+)` +
	`(?:\.\.\.| pid \d+\.\.\.|(?: failed| pid \d+ ended) with status (\d{1,3})\.?)$`

const (
	scriptEnd = " End of script, highest exit code "
	// maxScriptLine spares the pattern a job's long lines, on which it is slow.
	maxScriptLine = 256
	// timeLine begins what the script adds to a container's own log once that has ended.
	timeLine = "real\t"
)

// scriptLines keeps a log's first line of text, and the script's. Probes
// and a pre-exec command can put any amount of output between them.
func scriptLines(log io.Reader) (string, error) {
	scriptLine := regexp.MustCompile(scriptPattern)
	var kept strings.Builder
	for lines := bufio.NewReader(log); ; {
		line, err := lines.ReadSlice('\n')
		line = bytes.TrimSpace(line)
		if len(line) > 0 && kept.Len() == 0 || len(line) <= maxScriptLine && scriptLine.Match(line) || bytes.HasPrefix(line, []byte(timeLine)) {
			kept.WriteString(string(line) + "\n")
		}
		switch {
		case errors.Is(err, io.EOF), bytes.Contains(line, []byte(scriptEnd)), kept.Len() > maxReply:
			return kept.String(), nil
		case err != nil && !errors.Is(err, bufio.ErrBufferFull):
			return "", err
		}
	}
}

// parseScript returns the exits that the Slurm plugin's script has logged, and whether the log is such a script's.
func parseScript(log string) (script podReport, ok bool) {
	scriptLine := regexp.MustCompile(scriptPattern)
	started := map[string]timestamp{}
	exit := func(name string, code int32, at timestamp) containerReport {
		return containerReport{Name: name, State: stateReport{Terminated: &exitReport{ExitCode: &code, StartedAt: started[name], FinishedAt: at}}}
	}
	var init string
	for line := range strings.Lines(log) {
		match := scriptLine.FindStringSubmatch(strings.TrimSpace(line))
		if match == nil {
			continue
		}
		parsed, err := time.Parse(time.RFC3339, match[1])
		if err != nil {
			continue
		}
		at, act, name := timestamp(parsed), match[2], match[3]
		code, err := strconv.ParseInt(match[4], 10, 32)
		switch ended := err == nil; {
		case ended && act == "InitContainer":
			script.InitContainers = append(script.InitContainers, exit(name, int32(code), at))
			return script, true
		case ended:
			script.Containers = append(script.Containers, exit(name, int32(code), at))
		default:
			// The script goes on only after an init container has succeeded.
			if init != "" {
				script.InitContainers = append(script.InitContainers, exit(init, 0, at))
			}
			started[name] = at
			init, ok = "", true
			if act == "Running init container" {
				init = name
			}
		}
	}
	return script, ok
}

func (r podReport) initFailed() bool {
	return slices.ContainsFunc(r.InitContainers, func(c containerReport) bool {
		return c.State.Terminated != nil && !c.State.Terminated.isZero()
	})
}
