//go:build linux

package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// manifestTimeout is twice as long as NFS caches a folder by default.
const manifestTimeout = 2 * time.Minute

// allocation is what Slurm has told the job.
type allocation struct {
	Dir         spool.JobDir
	JobID, Host string
	StartedAt   time.Time
	// GPUs is the value of CUDA_VISIBLE_DEVICES.
	GPUs     string
	TempDir  string
	Requeued bool
}

// parseAllocation takes the arguments that Script passes.
func parseAllocation(args []string) (allocation, error) {
	if len(args) != 7 || args[1] == "" {
		return allocation{}, errors.New("this command is for the batch script of a Slurm job")
	}
	hostname, _ := os.Hostname()
	a := allocation{
		Dir:       spool.JobDir(args[0]),
		JobID:     args[1],
		Requeued:  cmp.Or(args[2], "0") != "0",
		Host:      cmp.Or(args[3], hostname),
		StartedAt: time.Now(),
		TempDir:   args[5],
		GPUs:      args[6],
	}
	// Slurm gives the start from 23.02 on. Before that, the time that a prolog took goes uncounted.
	if seconds, err := strconv.ParseInt(args[4], 10, 64); err == nil && seconds > 0 && seconds < a.StartedAt.Unix() {
		a.StartedAt = time.Unix(seconds, 0)
	}
	return a, nil
}

// failure is why a job cannot run its pod, or not any longer.
type failure struct {
	Cause   spool.Cause
	Message string
}

func (f *failure) Error() string { return f.Message }

func unsupported(format string, err error) error {
	return &failure{spool.CauseUnsupported, fmt.Sprintf(format, err)}
}

// asFailure takes an error that names no cause for a fault of the job's own.
func asFailure(err error) *failure {
	if known, ok := errors.AsType[*failure](err); ok {
		return known
	}
	return &failure{spool.CauseBroken, err.Error()}
}

// batchStep is the job's first process. Its working directory is the Node's folder, which Script has checked.
type batchStep struct {
	allocation allocation
	output     *output
	log        *slog.Logger
	// terminated ends when the job is told to.
	terminated context.Context
	reread     chan os.Signal
	// lastReport has the pod process's, which the file may lag behind.
	lastReport lastLine
}

func runBatchStep(args []string) int {
	proc.SetName()
	terminated, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	defer stop()
	output := newOutput(os.Stderr)
	defer output.flush()
	b := &batchStep{output: output, log: slog.New(slog.NewTextHandler(output, nil)), terminated: terminated, reread: make(chan os.Signal, 1)}
	signal.Notify(b.reread, RereadSignal)

	manifest, err := b.claim(args)
	if err != nil {
		b.log.Error("this job runs no pod", "error", err)
		return exitFailed
	}
	b.log.Info("running the pod", "pod", manifest.Pod.Namespace+"/"+manifest.Pod.Name, "uid", manifest.Pod.UID)
	scratch, err := newScratch(manifest.Site.ScratchDir, b.allocation)
	if err != nil {
		b.reportFailure(manifest.Key, err)
		return exitFailed
	}
	go scratch.sweep(b.log)
	defer scratch.remove(b.log)

	// The rest of the Manifest is not held while the pod runs.
	key := manifest.Key
	code, err := b.runPod(manifest, scratch)
	if err != nil {
		b.reportFailure(key, err)
		return exitFailed
	}
	return code
}

// claim returns the pod's Manifest, if this is the one job to run it.
func (b *batchStep) claim(args []string) (manifest *spool.Manifest, err error) {
	if b.allocation, err = parseAllocation(args); err != nil {
		return nil, err
	}
	if b.allocation.Requeued {
		return nil, errors.New("the job has been requeued, and a pod runs only once")
	}
	var holder string
	// An error of the shared folder may be as short-lived as its delay in showing a file.
	_ = wait.PollUntilContextTimeout(b.terminated, 250*time.Millisecond, manifestTimeout, true, func(context.Context) (bool, error) {
		if manifest, err = b.allocation.Dir.ReadManifest(); err == nil {
			holder, err = b.allocation.Dir.Claim(b.allocation.JobID)
		}
		return err == nil, nil
	})
	if err == nil && holder != b.allocation.JobID {
		err = fmt.Errorf("the pod has been claimed already, by %q", holder)
	}
	return manifest, err
}
