// Package batch runs Slurm's commands, and reads what they print.
//
// It uses only options and output that Slurm has had since 21.08. That rules out --json,
// which needs a plugin that many sites do not build.
package batch

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

const (
	// commandTimeout leaves a command the time to try a backup controller.
	commandTimeout = time.Minute
	// maxMessage bounds what is passed on of a command's complaint.
	maxMessage = 1000
)

// Client runs Slurm's commands as the agent's user. It may be used from several goroutines.
type Client struct {
	path    string
	environ []string
}

// NewClient returns a client that looks for the commands in path, a list like PATH, and gives
// them environ, which comes from [Environ].
func NewClient(path string, environ []string) *Client {
	return &Client{path: path, environ: environ}
}

// Environ picks the variables that Slurm's commands need to run and to find their cluster.
// Slurm stores them with each job, so none may hold a secret. The rest would also change
// what the commands do, as SBATCH_ARRAY_INX and SQUEUE_PARTITION would.
func Environ(getenv func(name string) string) []string {
	var environ []string
	for _, name := range []string{
		"LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "KRB5CCNAME",
		"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", clustersVariable,
	} {
		if value := getenv(name); value != "" {
			environ = append(environ, name+"="+value)
		}
	}
	return environ
}

// clustersVariable is how the modules of a site with several clusters choose one.
const clustersVariable = "SLURM_CLUSTERS"

// Cluster is the value of SLURM_CLUSTERS, which is empty for the local cluster.
func (c *Client) Cluster() string {
	for _, variable := range c.environ {
		if value, ok := strings.CutPrefix(variable, clustersVariable+"="); ok {
			return value
		}
	}
	return ""
}

// LookPath returns the file of a program in the client's path.
func (c *Client) LookPath(name string) (string, error) {
	if file, found := proc.LookPath(name, c.path); found {
		return file, nil
	}
	return "", fmt.Errorf("%s is not on PATH", name)
}

// commandError is the failure of a command that was started.
type commandError struct {
	name string
	// words are what it printed.
	words string
	// exited is false if it was killed, so that its words may be incomplete.
	exited bool
	cause  error
}

func (e *commandError) Error() string {
	switch {
	case e.words == "":
		return fmt.Sprintf("%s: %v", e.name, e.cause)
	case e.exited:
		return fmt.Sprintf("%s: %s", e.name, shorten(e.words))
	}
	return fmt.Sprintf("%s: %v, after: %s", e.name, e.cause, shorten(e.words))
}

func (e *commandError) Unwrap() error { return e.cause }

// run returns a command's standard output, even if it fails. Any error but a *commandError
// says that the command did not start.
func (c *Client) run(ctx context.Context, timeout time.Duration, stdin, name string, args ...string) (string, error) {
	file, err := c.LookPath(name)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer in %s", timeout))
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, file, args...)
	cmd.Env = append(slices.Clip(c.environ), "PATH="+c.path, "LC_ALL=C")
	cmd.Dir = "/"
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Second
	// A forgotten sbatch may still submit, so it must outlive neither its deadline nor the
	// agent. It gets a process group, because a site's sbatch is often a script.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	proc.DieWithParent(cmd.SysProcAttr)
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	// Linux kills the command when the thread that started it ends, as it would if a
	// goroutine that gives up its thread got this one.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return "", fmt.Errorf("starting %s: %w", name, err)
	}
	if err = cmd.Wait(); err == nil {
		return stdout.String(), nil
	}
	failure := &commandError{name: name, words: wordsOf(name, stderr.String()), cause: err}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		failure.exited = true
	} else if ctx.Err() != nil {
		failure.cause = context.Cause(ctx)
	}
	return stdout.String(), failure
}

// wordsOf joins the lines of a command's complaint, without the prefix that each has.
func wordsOf(command, text string) string {
	var lines []string
	for line := range strings.Lines(strings.ToValidUTF8(text, "?")) {
		line = strings.TrimPrefix(line, command+": ")
		line = strings.TrimPrefix(line, "error: ")
		line = strings.Join(strings.FieldsFunc(line, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " ")
		if line != "" {
			lines = append(lines, line)
		}
	}
	return strings.Join(slices.Compact(lines), "; ")
}

// shorten keeps the end of a long complaint, where Slurm gives its verdict.
func shorten(words string) string {
	if len(words) <= maxMessage {
		return words
	}
	return "..." + strings.ToValidUTF8(words[len(words)-maxMessage:], "")
}

// newSeparator returns a text to end each field with. Slurm escapes nothing, and the names
// and folders of the user's jobs may hold any character, so it is random.
func newSeparator() string { return "|" + rand.Text()[:12] + "|" }

// splitRecords splits output in which every field ends with the separator, and every record
// begins a line. It skips other lines, such as a wrapper's notice or the cluster's name.
func splitRecords(output, separator string, width int) ([][]string, error) {
	fields := strings.Split(output, separator)
	if len(fields) == 1 && regexp.MustCompile(`(?m)^\s*\d+\s`).MatchString(output) {
		return nil, errors.New("the output is not in the format asked for, as if a site's wrapper had changed that")
	}
	fields = fields[:len(fields)-1]
	if len(fields)%width != 0 {
		return nil, fmt.Errorf("the output has %d fields, where each record has %d", len(fields), width)
	}
	var records [][]string
	for record := range slices.Chunk(fields, width) {
		record[0] = record[0][strings.LastIndexByte(record[0], '\n')+1:]
		records = append(records, record)
	}
	return records, nil
}
