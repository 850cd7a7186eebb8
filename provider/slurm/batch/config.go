package batch

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Config is what jobs need to know of the site's slurm.conf.
type Config struct {
	// KillWait is the time between the SIGTERM and the SIGKILL with which Slurm ends a job.
	KillWait time.Duration
	// SocketPaths are munge's socket, if the site has moved it, and slurmd's spool folder, which
	// has those of the job steps. Whoever can connect to one acts as the user.
	SocketPaths []string
}

// Config asks the controller.
func (c *Client) Config(ctx context.Context) (*Config, error) {
	output, err := c.run(ctx, commandTimeout, "", "scontrol", "show", "config")
	if err != nil {
		return nil, err
	}
	return parseConfig(output)
}

func parseConfig(output string) (*Config, error) {
	values := map[string]string{}
	for line := range strings.Lines(output) {
		name, value, _ := strings.Cut(line, "=")
		values[strings.TrimSpace(name)] = strings.TrimSpace(value)
	}
	killWait, err := time.ParseDuration(strings.TrimSuffix(values["KillWait"], " sec") + "s")
	spool := values["SlurmdSpoolDir"]
	if err != nil || spool == "" {
		return nil, errors.New("scontrol shows no KillWait or no SlurmdSpoolDir")
	}
	// %n and %h stand for each node's name.
	for strings.Contains(spool, "%") {
		spool = filepath.Dir(spool)
	}
	paths := []string{spool}
	for option := range strings.SplitSeq(values["AuthInfo"], ",") {
		// An older configuration has the path alone.
		paths = append(paths, strings.TrimPrefix(option, "socket="))
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return !filepath.IsAbs(path) || path == "/" })
	return &Config{KillWait: killWait, SocketPaths: paths}, nil
}
