package slurm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/exports"
	"github.com/vkubelet/vkubelet/provider/slurm/job"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/netfs"
)

const (
	// trialNode names the trial's folder. No Node can have this name, so no agent looks there.
	trialNode = "_trial"
	// trialTimeout includes the wait in the queue. trialTimeLimit also ends the job of a trial that was killed.
	trialTimeout   = 30 * time.Minute
	trialTimeLimit = 5 * time.Minute
	// trialStepTimeout is for the link to come up, for a call over it, and for the job to leave the queue.
	trialStepTimeout = 20 * time.Second
	trialReadPeriod  = 100 * time.Millisecond
)

// trial runs a built-in pod in a real job. It stands in for the agent, with a folder and a port of its own.
type trial struct {
	settings *Settings
	slurm    *batch.Client
	report   func(provider.Finding)

	dir       spool.JobDir
	manifest  *spool.Manifest
	request   batch.Request
	addresses []string
	link      atomic.Pointer[link.Job]

	// jobID is empty unless sbatch has answered with one. submitted says that there may be a job.
	jobID     string
	submitted bool
	began     time.Time
	nextPoll  time.Time
	// lastReason is the last one shown for the job's wait.
	lastReason string
}

// RunTrial implements provider.TrialRunner.
func (s *Settings) RunTrial(ctx context.Context, report func(provider.Finding)) {
	ctx, cancel := context.WithTimeoutCause(ctx, trialTimeout, fmt.Errorf("it has not ended in %s", trialTimeout))
	defer cancel()
	t := &trial{settings: s, slurm: batch.NewClient(s.path, s.environ), report: report}
	defer t.cleanUp(context.WithoutCancel(ctx))

	for _, step := range []struct {
		check string
		// run returns what it has shown, or an error that wraps a provider.Fix.
		run func(context.Context) (string, error)
	}{
		{"trial files", t.prepare},
		{"trial job", t.submit},
		{"compute node", t.awaitNode},
		{"container", t.awaitContainer},
		{"link", t.awaitLink},
		{"exec in jobs", t.tryExec},
		{"egress", t.tryEgress},
	} {
		detail, err := step.run(ctx)
		if err != nil && ctx.Err() != nil {
			err = fmt.Errorf("the trial was given up (%w): %w", context.Cause(ctx), provider.Fix("run it again, perhaps on a partition with a shorter queue"))
		}
		if err != nil {
			fix, _ := errors.AsType[provider.Fix](err)
			report(provider.Finding{Check: step.check, Detail: strings.TrimSuffix(err.Error(), ": "+string(fix)), Fix: cmp.Or(fix, "see to that, and try again")})
			return
		}
		report(provider.Finding{Check: step.check, Detail: detail})
	}
	if s.exports {
		report(t.tryExports(ctx))
	}
}

func (t *trial) prepare(ctx context.Context) (string, error) {
	s := t.settings
	removeOldTrials(string(s.SharedDir))
	node, err := spool.Open(string(s.SharedDir), rand.Text(), trialNode)
	if err != nil {
		return "", err
	}
	t.dir = node.Job(trialUID)
	binary, err := node.InstallBinary()
	if err != nil {
		return "", err
	}
	if t.manifest, err = s.trialManifest(ctx, node); err != nil {
		return "", err
	}
	partitions, err := t.slurm.Partitions(ctx)
	if err != nil {
		return "", err
	}
	if t.request, err = s.request(t.manifest.Pod, partitions); err != nil {
		return "", err
	}
	t.request.TimeLimit = shorter(t.request.TimeLimit, trialTimeLimit)
	t.request.DefaultTimeLimit = false
	t.request.Script, t.request.Args = job.Script, []string{binary, string(t.dir)}
	t.request.WorkDir, t.request.Output = string(t.dir), t.dir.Output()
	t.manifest.Binary, t.manifest.TimeLimit = binary, t.request.TimeLimit
	if err := errors.Join(t.dir.WriteManifest(t.manifest), t.listen(ctx)); err != nil {
		return "", err
	}
	return "this program and an empty image are in " + string(node), nil
}

// removeOldTrials removes the folders of trials that were killed.
func removeOldTrials(sharedDir string) {
	entries, _ := os.ReadDir(sharedDir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && strings.HasPrefix(entry.Name(), trialNode+"-") && time.Since(info.ModTime()) > 2*trialTimeout {
			_ = os.RemoveAll(filepath.Join(sharedDir, entry.Name()))
		}
	}
}

// listen takes a free port even if the settings name one, which an agent has or may want at any time.
func (t *trial) listen(ctx context.Context) error {
	host, _, _ := net.SplitHostPort(string(t.settings.LinkAddress))
	listener, err := link.Listen(net.JoinHostPort(host, "0"), slog.New(slog.DiscardHandler))
	if err != nil {
		return fmt.Errorf("%w: %w", err, provider.Fix("set VKUBELET_SLURM_LINK_ADDRESS to an address of this host"))
	}
	go func() { _ = listener.Serve(ctx, t) }() // A failure shows as a job that never connects.
	for _, host := range t.settings.advertisedHosts() {
		t.addresses = append(t.addresses, net.JoinHostPort(host, strconv.Itoa(listener.Port())))
	}
	return t.dir.Node().WriteAgent(t.addresses)
}

// Key, Connected, Reported, Refresh and DialExport implement link.Jobs.
func (t *trial) Key(uid types.UID) []byte {
	if uid != trialUID {
		return nil
	}
	return t.manifest.Key
}

func (t *trial) Connected(connected *link.Job) { t.link.Store(connected) }

// Reported drops the Report, because the trial is to show that the one in the shared folder arrives.
func (*trial) Reported(types.UID, *spool.Report) {}

func (t *trial) Refresh(context.Context, types.UID) (*spool.Manifest, error) { return t.manifest, nil }

func (*trial) DialExport(context.Context, types.UID, types.NamespacedName, int32) (io.ReadWriteCloser, error) {
	return nil, errors.ErrUnsupported
}

func (t *trial) submit(ctx context.Context) (_ string, err error) {
	t.jobID, err = t.slurm.Submit(ctx, t.request)
	_, refused := errors.AsType[*batch.Refusal](err)
	t.submitted = !refused && !errors.Is(err, batch.ErrNotSubmitted)
	if err != nil {
		return "", fmt.Errorf("%w: %w", err, fixForSubmission(err))
	}
	t.began = time.Now()
	t.nextPoll = t.began.Add(time.Second)
	return "submitted as Slurm job " + t.jobID + "; Ctrl-C cancels it", nil
}

func (t *trial) awaitNode(ctx context.Context) (string, error) {
	report, err := t.await(ctx, func(*spool.Report) bool { return true })
	if err != nil {
		return "", fmt.Errorf("%w: %w", err, provider.Fix("set VKUBELET_SLURM_SHARED_DIR to a folder that compute nodes have at the same path, and can write to and run programs from"))
	}
	return report.Host + " runs this program from the shared folder, and writes to that", nil
}

func (t *trial) awaitContainer(ctx context.Context) (string, error) {
	var problem string
	report, err := t.await(ctx, func(report *spool.Report) bool {
		problem = trialProblem(report)
		return problem != "" || slices.ContainsFunc(report.Status.Containers, func(c v1.ContainerStatus) bool { return c.State.Running != nil })
	})
	if problem = cmp.Or(problem, errorText(err)); problem != "" {
		return "", fmt.Errorf("%s: %w", problem, fixForContainer(problem))
	}
	namespaces := "user and network namespaces"
	if t.settings.onHostNetwork() {
		namespaces = "a user namespace"
	}
	return fmt.Sprintf("Apptainer on %s mounts an image through FUSE, and runs it in %s, with a scratch folder", report.Host, namespaces), nil
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// await reads the job's Report until it is the one wanted, or the job is over.
func (t *trial) await(ctx context.Context, wanted func(*spool.Report) bool) (report *spool.Report, err error) {
	err = wait.PollUntilContextCancel(ctx, trialReadPeriod, true, func(ctx context.Context) (bool, error) {
		// Slurm is asked first, so that a job's last Report is not missed.
		ended := t.poll(ctx)
		report, _ = t.dir.ReadReport()
		if report != nil && wanted(report) {
			return true, nil
		}
		return false, ended
	})
	return report, err
}

// poll says why the job is over, if it is. It asks Slurm the less often the longer the trial has taken.
func (t *trial) poll(ctx context.Context) error {
	if time.Now().Before(t.nextPoll) {
		return nil
	}
	jobs, err := t.jobs(ctx)
	t.nextPoll = time.Now().Add(min(time.Second+time.Since(t.began)/4, t.settings.PollPeriod))
	switch {
	case err != nil:
		return nil //nolint:nilerr // A controller that is away says nothing of the job.
	case len(jobs) == 0:
		return t.withOutput("the job has left the queue")
	}
	switch own := jobs[0]; {
	case own.State.Ended() && own.Failure() != nil:
		return t.withOutput(own.Failure().Message)
	case own.State.Ended():
		return t.withOutput(fmt.Sprintf("the job has exited with code %d", own.ExitCode))
	case own.State.Pending() && own.Reason != "" && own.Reason != t.lastReason:
		t.lastReason = own.Reason
		t.report(provider.Finding{Check: "trial job", Detail: "it waits in the queue: " + own.Reason})
	}
	return nil
}

// jobs finds the trial's job by its folder, as sbatch may not have answered.
func (t *trial) jobs(ctx context.Context) ([]batch.Job, error) {
	jobs, err := t.slurm.Queue(ctx)
	return slices.DeleteFunc(jobs, func(queued batch.Job) bool { return queued.WorkDir != string(t.dir) }), err
}

// withOutput adds the end of the job's output, which is about to be removed.
func (t *trial) withOutput(message string) error {
	const most = 600
	netfs.Revalidate(filepath.Dir(t.dir.Output()))
	output, _ := os.ReadFile(t.dir.Output())
	if text := strings.TrimSpace(string(output[max(len(output)-most, 0):])); text != "" {
		message += ", after printing: " + text
	}
	return errors.New(message)
}

func (t *trial) awaitLink(ctx context.Context) (string, error) {
	connected := func(context.Context) (bool, error) { return t.link.Load() != nil, nil }
	if wait.PollUntilContextTimeout(ctx, trialReadPeriod, trialStepTimeout, true, connected) == nil {
		return "the job reaches this host, as logs -f, exec and port-forward need", nil
	}
	fix := "set VKUBELET_SLURM_ADVERTISE_ADDRESS to an address of this host that compute nodes reach, and VKUBELET_SLURM_LINK_ADDRESS to a port that is open to them"
	if _, port, _ := net.SplitHostPort(string(t.settings.LinkAddress)); port != "" && port != "0" {
		fix += ". The trial leaves port " + port + " to the agent, so it cannot tell if only that one is open"
	}
	return "", fmt.Errorf("the job has not reached this host at %s: %w", strings.Join(t.addresses, ", "), provider.Fix(fix))
}

func (t *trial) tryExec(ctx context.Context) (string, error) {
	if err := t.exec(ctx, trialWrite); err != nil {
		return "", fmt.Errorf("%w: %w", err, provider.Fix("see that the compute nodes' nsenter is util-linux's"))
	}
	return "a command joins the container", nil
}

func (t *trial) tryEgress(ctx context.Context) (string, error) {
	if err := t.exec(ctx, append([]string{trialDial}, t.addresses...)...); err != nil {
		return "", fmt.Errorf("the container cannot reach this host: %w: %w", err, provider.Fix("put a newer pasta on PATH, or set VKUBELET_SLURM_NETWORK=host"))
	}
	return "the container reaches this host", nil
}

// tryExports gives a warning at worst, as pods run without Services too.
func (t *trial) tryExports(ctx context.Context) provider.Finding {
	finding := provider.Finding{Check: "exported Services", Detail: "the container reaches the job's name server, through a veth pair"}
	var problem string
	if report, _ := t.dir.ReadReport(); report != nil {
		if i := slices.IndexFunc(report.Events, func(event spool.Event) bool { return event.Reason == exports.ReasonUnreachable }); i >= 0 {
			problem = report.Events[i].Message
		}
	}
	if problem == "" {
		problem = errorText(t.exec(ctx, trialDial, net.JoinHostPort(egress.NameServerIP, "53")))
	}
	if problem != "" {
		finding.Detail, finding.Warning = problem, true
		finding.Fix = "ask the site's administrators to let a job make a second network namespace, and to load the kernel's veth module; or set VKUBELET_GATEWAY_EXPORTS=false"
		if t.settings.onHostNetwork() {
			finding.Fix = "unset VKUBELET_SLURM_NETWORK, or set VKUBELET_GATEWAY_EXPORTS=false"
		}
	}
	return finding
}

func (t *trial) exec(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, trialStepTimeout)
	defer cancel()
	var stderr strings.Builder
	err := t.link.Load().Exec(ctx, provider.ContainerRef{Pod: trialUID, Name: trialContainer}, trialCommandLine(args...), provider.Streams{Stderr: &stderr})
	if _, exited := errors.AsType[*provider.ExitError](err); exited && stderr.Len() > 0 {
		return errors.New(strings.TrimSpace(stderr.String()))
	}
	return err
}

// cleanUp waits for the job to end before it removes the files, as the job needs its program to clean up the node.
func (t *trial) cleanUp(ctx context.Context) {
	if t.dir == "" {
		return
	}
	warn := func(detail, fix string) {
		t.report(provider.Finding{Check: "trial clean-up", Detail: detail, Fix: provider.Fix(fix), Warning: true})
	}
	if t.submitted {
		if err := t.endJob(ctx); err != nil {
			warn("the job may still be in the queue: "+err.Error(), "scancel "+cmp.Or(t.jobID, "--me --name="+t.request.Name))
		}
	}
	if err := os.RemoveAll(string(t.dir.Node())); err != nil {
		warn(err.Error(), "remove "+string(t.dir.Node()))
	}
}

func (t *trial) endJob(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, trialStepTimeout)
	defer cancel()
	for pause := trialReadPeriod; ; pause *= 2 {
		jobs, err := t.jobs(ctx)
		if jobs = slices.DeleteFunc(jobs, func(queued batch.Job) bool { return queued.State.Ended() }); len(jobs) == 0 {
			return err
		}
		if jobs[0].State != batch.Completing {
			if err := t.slurm.Cancel(ctx, jobs[0].ID); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return nil // It is cancelled, and a site's epilog may take long.
		case <-time.After(pause):
		}
	}
}
