package batch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// idsPerCommand keeps a command line, and the database's query, short.
const idsPerCommand = 200

// Queue returns all of the user's jobs that the controller remembers, ended ones included.
// Each error wraps provider.ErrUnreachable.
func (c *Client) Queue(ctx context.Context) ([]Job, error) {
	separator := newSeparator()
	columns := []string{"JobID", "Name", "WorkDir", "State", "Reason", "NodeList", "TimeLimit", "exit_code", "RestartCnt"}
	// A width of zero neither pads nor cuts.
	format := strings.Join(columns, ":0"+separator+",") + ":0" + separator
	// --all adds hidden partitions. With --local, a federation's cluster that is away cannot shorten the list.
	output, err := c.run(ctx, commandTimeout, "", "squeue", "--me", "--all", "--local", "--states=all", "--noheader", "--Format="+format)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", provider.ErrUnreachable, err)
	}
	jobs, err := parseJobs(output, separator, len(columns))
	if err != nil {
		return nil, fmt.Errorf("%w: squeue: %w", provider.ErrUnreachable, err)
	}
	return jobs, nil
}

// Past returns those of the jobs that the site's accounts have. A site that keeps none has
// none, and that is no error. Slurm reuses IDs, so compare each job's WorkDir.
func (c *Client) Past(ctx context.Context, ids ...string) ([]Job, error) {
	if _, err := c.LookPath("sacct"); err != nil {
		return nil, nil // A site without accounts need not install it.
	}
	if err := checkIDs(ids); err != nil {
		return nil, err
	}
	separator := newSeparator()
	columns := []string{"JobIDRaw", "JobName", "WorkDir", "State", "Reason", "NodeList", "Timelimit", "ExitCode"}
	args := []string{"--allocations", "--noheader", "--parsable", "--delimiter=" + separator, "--format=" + strings.Join(columns, ",")}
	if cluster := c.Cluster(); cluster != "" {
		args = append(args, "--clusters="+cluster)
	}
	var all []Job
	for some := range slices.Chunk(ids, idsPerCommand) {
		output, err := c.run(ctx, commandTimeout, "", "sacct", append(slices.Clip(args), "--jobs="+strings.Join(some, ","))...)
		if err != nil && strings.Contains(err.Error(), "accounting storage is disabled") {
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
		jobs, err := parseJobs(output, separator, len(columns))
		if err != nil {
			return nil, fmt.Errorf("sacct: %w", err)
		}
		all = append(all, jobs...)
	}
	for i := range all {
		// The accounts keep the last reason for which a job waited, and not why it failed.
		all[i].Reason = ""
	}
	return all, nil
}

// parseJobs reads the columns of Queue, or of Past, which lacks the last.
func parseJobs(output, separator string, width int) ([]Job, error) {
	records, err := splitRecords(output, separator, width)
	if err != nil {
		return nil, err
	}
	jobs := make([]Job, 0, len(records))
	for _, record := range records {
		// sacct has "CANCELLED by 1000".
		state, _, _ := strings.Cut(record[3], " ")
		job := Job{ID: record[0], Name: record[1], WorkDir: record[2], State: State(state)}
		if record[4] != "None" {
			job.Reason = record[4]
		}
		if record[5] != "None assigned" {
			job.Node = record[5]
		}
		job.TimeLimit, _ = parseSlurmTime(record[6])
		job.ExitCode, job.Signal = parseExit(record[7])
		if len(record) > 8 {
			job.Restarts, _ = strconv.Atoi(record[8])
		}
		jobs = append(jobs, job)
	}
	return jobs, nil
}

// parseExit reads "code:signal", or the wait status that older versions of squeue print.
func parseExit(text string) (code, signal int) {
	first, second, paired := strings.Cut(text, ":")
	code, _ = strconv.Atoi(first)
	if paired {
		signal, _ = strconv.Atoi(second)
		return code, signal
	}
	if code < 0 {
		return 0, 0
	}
	return code >> 8 & 0xff, code & 0x7f
}

// Cancel ends the jobs: Slurm sends each SIGTERM, and SIGKILL after the site's KillWait.
// A job that is over or forgotten is no error.
func (c *Client) Cancel(ctx context.Context, ids ...string) error { return c.cancel(ctx, ids) }

// CancelPending is Cancel for those of the jobs that have not started.
func (c *Client) CancelPending(ctx context.Context, ids ...string) error {
	return c.cancel(ctx, ids, "--state=PENDING")
}

func (c *Client) cancel(ctx context.Context, ids []string, options ...string) error {
	var problems []error
	for some := range slices.Chunk(ids, idsPerCommand) {
		problems = append(problems, c.scancel(ctx, some, options...))
	}
	return errors.Join(problems...)
}

// SignalBatchStep signals the process of a running job's script, and no other.
func (c *Client) SignalBatchStep(ctx context.Context, id string, signal syscall.Signal) error {
	return c.scancel(ctx, []string{id}, "--batch", "--signal="+strconv.Itoa(int(signal)))
}

func (c *Client) scancel(ctx context.Context, ids []string, options ...string) error {
	if err := checkIDs(ids); err != nil {
		return err
	}
	_, err := c.run(ctx, commandTimeout, "", "scancel", append(options, ids...)...)
	failure, ok := errors.AsType[*commandError](err)
	if !ok || !failure.exited || failure.words == "" {
		return err
	}
	for line := range strings.SplitSeq(failure.words, "; ") {
		if !strings.Contains(line, "Invalid job id specified") && !strings.Contains(line, "already completing or completed") {
			return err
		}
	}
	return nil
}

// Shorten lowers the time limit of the jobs.
func (c *Client) Shorten(ctx context.Context, limit time.Duration, ids ...string) error {
	if err := checkIDs(ids); err != nil {
		return err
	}
	for some := range slices.Chunk(ids, idsPerCommand) {
		if _, err := c.run(ctx, commandTimeout, "", "scontrol", "update", "JobId="+strings.Join(some, ","), "TimeLimit="+minutes(limit)); err != nil {
			return err
		}
	}
	return nil
}

// checkIDs keeps an ID from a damaged file from being taken for an option, which could select other jobs.
func checkIDs(ids []string) error {
	for _, id := range ids {
		if number, err := strconv.ParseUint(id, 10, 32); err != nil || number == 0 {
			return fmt.Errorf("%q is not a job's ID", id)
		}
	}
	return nil
}
