package batch

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// SubmitTimeout is the longest that Submit takes. It outlasts the two minutes for which sbatch
// retries while the queue is full, so that sbatch can say that it made nothing.
const SubmitTimeout = 150 * time.Second

// Request is a job of one task on one node. A zero field leaves the choice to Slurm.
type Request struct {
	Name string
	// Script must be constant text, as Slurm reads directives in it. Args are its arguments.
	Script string
	Args   []string
	// WorkDir and Output are absolute paths. Output gets what the script and Slurm print.
	WorkDir, Output string

	Partition, Account, QOS string
	CPUs                    int
	MemoryMiB               int64
	GPUs                    int
	// TimeLimit is rounded up to whole minutes.
	TimeLimit time.Duration
	// DefaultTimeLimit leaves the limit to Slurm, which knows those of the QOS and the association.
	// TimeLimit is then only a ceiling, to which the caller must Shorten a job that gets more.
	DefaultTimeLimit bool
}

// Refusal says that Slurm will not take the job, however often it is asked.
type Refusal struct {
	// Message is in Slurm's words, or in those of the site's plugin.
	Message string
}

func (r *Refusal) Error() string { return r.Message }

// ErrNotSubmitted is wrapped by an error after which there is certainly no job, and a later
// attempt may succeed.
var ErrNotSubmitted = errors.New("the job cannot be submitted yet")

// Submit returns the new job's ID. After an error that is neither a *Refusal nor wraps
// ErrNotSubmitted, the job may exist, or may still come to.
func (c *Client) Submit(ctx context.Context, request Request) (id string, err error) {
	output, err := c.sbatch(ctx, "--parsable", request)
	// The ID counts even if a site's wrapper has failed after printing it.
	if match := regexp.MustCompile(`(?m)^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\r?\n`).FindAllStringSubmatch(output, -1); match != nil {
		return match[len(match)-1][1], nil
	}
	if err == nil {
		err = fmt.Errorf("sbatch printed no job ID, but %q", shorten(output))
	}
	return "", err
}

// Test asks whether Slurm would take the job, and submits nothing. Its errors are those of Submit.
func (c *Client) Test(ctx context.Context, request Request) error {
	_, err := c.sbatch(ctx, "--test-only", request)
	return err
}

func (c *Client) sbatch(ctx context.Context, mode string, request Request) (string, error) {
	args, err := request.arguments()
	if err != nil {
		return "", &Refusal{Message: err.Error()}
	}
	output, err := c.run(ctx, SubmitTimeout, request.Script, "sbatch", append([]string{mode}, args...)...)
	if err != nil {
		err = classify(err)
	}
	return output, err
}

func (r Request) arguments() ([]string, error) {
	// Newer versions drop every backslash, however it is escaped.
	if strings.Contains(r.Output, `\`) {
		return nil, fmt.Errorf("a job's output cannot go to %s, as Slurm would drop the backslash", r.Output)
	}
	if slices.Contains(r.Args, ":") {
		return nil, errors.New("sbatch takes a lone colon for the start of a heterogeneous job")
	}
	args := []string{
		"--nodes=1", "--ntasks=1", "--no-requeue",
		// The environment is clean already. With any other value, slurmd runs the user's
		// login scripts to get one, and holds the job if they are slow.
		"--export=ALL",
		// A login node's limits on CPU time and address space are not meant for jobs.
		"--propagate=NONE",
		"--open-mode=append", "--output=" + strings.ReplaceAll(r.Output, "%", "%%"), "--chdir=" + r.WorkDir,
	}
	add := func(given bool, option string) {
		if given {
			args = append(args, option)
		}
	}
	add(r.Name != "", "--job-name="+r.Name)
	add(r.Partition != "", "--partition="+r.Partition)
	add(r.Account != "", "--account="+r.Account)
	add(r.QOS != "", "--qos="+r.QOS)
	add(r.CPUs > 0, fmt.Sprintf("--cpus-per-task=%d", r.CPUs))
	// To Slurm, no memory means all of the node's, and no time means for ever.
	add(r.MemoryMiB > 0, fmt.Sprintf("--mem=%dM", r.MemoryMiB))
	add(r.TimeLimit > 0 && !r.DefaultTimeLimit, "--time="+minutes(r.TimeLimit))
	// Unlike --gpus, this works with every select plugin.
	add(r.GPUs > 0, fmt.Sprintf("--gres=gpu:%d", r.GPUs))
	// A script can only have arguments if it has a name.
	return slices.Concat(args, []string{"/dev/stdin"}, r.Args), nil
}

// classify tells from a failure of sbatch whether a job may exist, and whether to try again.
// sbatch exits with 1 whatever the cause, so only its words tell.
func classify(err error) error {
	notSubmitted := fmt.Errorf("%w: %w", ErrNotSubmitted, err)
	failure, started := errors.AsType[*commandError](err)
	switch {
	case !started:
		return notSubmitted
	case !failure.exited:
		return err
	}
	refusal := &Refusal{Message: shorten(failure.words)}
	matches := func(pattern, text string) bool { return regexp.MustCompile(pattern).MatchString(text) }

	// The verdict is Slurm's text for an error number. What comes before it may be a plugin's.
	found := regexp.MustCompile(`.*(?:Batch job submission failed|allocation failure): ([^;]*)`).FindStringSubmatch(failure.words)
	if found == nil {
		switch {
		case matches(refusedLocally, failure.words):
			return refusal
		case matches(unableToStart, failure.words):
			return notSubmitted
		}
		return err
	}
	switch verdict := found[1]; {
	case matches(tryLater, verdict), strings.Contains(failure.words, "Munge encode failed"):
		return notSubmitted
	case strings.Contains(verdict, "accounting/QOS policy") && matches(submitLimit, failure.words):
		return notSubmitted
	case matches(answerLost, verdict):
		return err
	}
	// A job_submit plugin may answer with any number, so refusals cannot be listed.
	return refusal
}

// What sbatch says, from src/common/slurm_errno.c and src/sbatch in Slurm.
const (
	// tryLater are the verdicts of a controller that was not reached, or takes no jobs for now.
	tryLater = `\(connect failure\)|Communication connection failure|Connection refused|standby mode|` +
		`Unable to create job record|MaxJobCount|Resource temporarily unavailable|Rate limit exceeded|` +
		`nodes are busy|ports are in use|submissions disabled|presently disabled|\(inactive or drain\)|` +
		`I/O error writing script|Incompatible versions`
	// submitLimit names the limits on queued jobs, which lift as jobs end.
	submitLimit = `(Grp|Max)SubmitJob`
	// answerLost are the verdicts on an exchange that broke off, perhaps after the request went out.
	answerLost = `(?i)slurm controller|communication|connection|socket|timed out|message|zero bytes|packet|` +
		`header lengths|authentication|credential|broken pipe|unreachable|no route|transport endpoint|` +
		`interrupted|input/output|file descriptor|would block|try again|no error|^success`
	// refusedLocally is sbatch's own refusal, or that of a site's plugin in it.
	refusedLocally = `cli_filter plugin terminated with error|Plugin stack post-option processing failed|` +
		`[Ii]nvalid .*specification|Invalid numeric value|unrecognized option`
	// unableToStart is an sbatch that lacks its configuration, its libraries or the list of clusters.
	unableToStart = `configuration (file|source)|[Ff]ailed to initialize|error while loading shared libraries|` +
		`problem talking to the database|can't be reached now`
)
