//go:build linux

package job

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/slurm/apptainer"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/sandbox"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

const (
	// A job that has been queued for long waits this long for the agent, and then for fresh inputs.
	firstLinkTimeout    = time.Second
	firstRefreshTimeout = 2 * time.Second
)

// podProcess is the job's second process.
type podProcess struct {
	setup      podSetup
	log        *slog.Logger
	manifests  *manifests
	reports    *reporter
	uplink     *uplink
	supervisor *supervisor.Supervisor

	// status is the supervisor's. Only the final Report has a finished one.
	status *latest[*provider.Status]
	// signals also gets those that the batch step forwards.
	signals chan os.Signal
	// networkReady is closed by the batch step's notice.
	networkReady chan struct{}
	times        jobTimes
}

// servedPod is what the link serves to the agent.
type servedPod struct {
	*supervisor.Supervisor
	*manifests
	beforeDialPod func()
}

func runPodProcess(args []string) int {
	proc.SetName()
	p := &podProcess{
		log:          slog.New(slog.NewTextHandler(os.Stderr, nil)),
		status:       newLatest(&provider.Status{}),
		signals:      make(chan os.Signal, 8),
		networkReady: make(chan struct{}),
	}
	signal.Notify(p.signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGTSTP, syscall.SIGCONT)
	channel, err := openChannel(os.NewFile(channelFD, "channel"))
	if err != nil || len(args) != 1 || json.Unmarshal([]byte(args[0]), &p.setup) != nil {
		p.log.Error("this command is for the batch step of a Slurm job")
		return exitUnreported
	}
	// The kernel ends what is left when this process exits, so nothing is closed or waited for.
	switch phase, err := p.run(context.Background(), channel); {
	case err != nil:
		if channel.send(message{Failure: asFailure(err)}, nil) != nil {
			p.log.Error("the pod cannot run", "error", err)
		}
		return exitUnreported
	case phase != v1.PodSucceeded:
		return exitFailed
	default:
		return 0
	}
}

// run returns the pod's last phase, once that has been reported.
func (p *podProcess) run(ctx context.Context, channel *channel) (v1.PodPhase, error) {
	dir := p.setup.Allocation.Dir
	manifest, err := dir.ReadManifest()
	if err != nil {
		return "", err
	}
	// With a monotonic reading, the time limit is not moved by a step of the clock.
	p.times.startedAt = time.Now().Add(-time.Since(p.setup.Allocation.StartedAt))
	p.uplink = newUplink(dir, manifest.Key, channel.dial, p.log)
	p.manifests = newManifests(dir, manifest, p.uplink)
	p.reports = newReporter(dir, firstReport(p.setup.Allocation), p.log)
	box, err := p.open(ctx, manifest.Site, p.serveExports(ctx, manifest))
	if err != nil {
		return "", err
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() { fail(p.readNotices(channel)) }()
	go func() { fail(fmt.Errorf("the supervisor has stopped: %w", p.supervisor.Run(ctx))) }()
	go box.Watch(ctx, p.supervisor)
	go p.uplink.run(ctx, servedPod{p.supervisor, p.manifests, sync.OnceFunc(p.reusePorts)}, p.reports)
	go p.reports.save(ctx)
	go p.reports.copyTo(ctx, os.Stdout)
	go p.manifests.followFile(ctx)
	go returnMemory(ctx)

	p.uplink.state.await(ctx, firstLinkTimeout, func(state linkState) bool { return state != linkState{} })
	p.manifests.refresh(ctx, firstRefreshTimeout)
	status, err := p.drive(ctx)
	if err != nil {
		return "", err
	}
	p.reports.change(func(report *spool.Report) {
		// Containers that exit with 0 when told to have not done their work. Deletion is the exception, as under the kubelet.
		if report.Stopping != "" && report.Stopping != spool.CauseStop {
			status.Phase = v1.PodFailed
		}
		report.Status = status
		report.Final = true
	})
	p.reports.awaitFinal(p.uplink)
	return status.Phase, nil
}

// open sets up the namespaces and makes the supervisor.
func (p *podProcess) open(ctx context.Context, site spool.Site, clusterDNS []string) (*sandbox.Sandbox, error) {
	job := p.setup.Allocation
	disk, memory := filepath.Join(p.setup.Scratch, "disk"), filepath.Join(p.setup.Scratch, "memory")
	if err := errors.Join(os.Mkdir(disk, 0o700), os.Mkdir(memory, 0o700)); err != nil {
		return nil, err
	}
	if err := mountPrivate(memory); err != nil {
		return nil, unsupported(noUserNamespaces, err)
	}
	sandboxDir, runtimeDir, stateDir := filepath.Join(memory, "sandbox"), filepath.Join(memory, "runtime"), filepath.Join(memory, "state")
	if err := errors.Join(os.Mkdir(sandboxDir, 0o700), os.Mkdir(runtimeDir, 0o700), os.Mkdir(stateDir, 0o700)); err != nil {
		return nil, err
	}

	// Apptainer and the logs' writers take paths. Through this mount, no other user can redirect those.
	node := spool.Dir(filepath.Join(memory, "node"))
	if err := moveWorkingDirTo(string(node)); err != nil {
		return nil, err
	}

	podIPs := []string{egress.PodIP}
	if p.setup.HostNetwork {
		agent, _ := job.Dir.Node().ReadAgent() // any of the host's addresses does without
		podIPs[0] = egress.HostIP(ctx, agent)
	}
	box, err := sandbox.Open(sandbox.Options{
		Site: site, Job: job.Dir, PodIPs: podIPs, MemoryDir: sandboxDir, ScratchDir: disk, ResolvConf: p.setup.ResolvConf, ClusterDNS: clusterDNS,
		TempDir: filepath.Dir(p.setup.Scratch), JobID: job.JobID, Log: p.log, Event: p.reports.addEvent,
	})
	if err != nil {
		return nil, err
	}
	runtime, err := apptainer.New(apptainer.Options{
		Sandbox: box, Site: site, Job: node.Job(job.Dir.UID()), MemoryDir: runtimeDir, Binary: filepath.Join(string(node), os.Args[0]), GPUs: job.GPUs, Log: p.log,
		Image: func(spec *v1.Container) (*spool.Image, error) { return p.manifests.image(spec, node) },
		Event: p.reports.addEvent,
	})
	if err != nil {
		return nil, unsupported("no container can run: %v", err)
	}
	// This process is in the pod's network, so the supervisor takes that for the host's, and dials ports itself.
	host := provider.Host{NodeName: job.Host, StateDir: stateDir, NodeIPs: func() []string { return podIPs }, Log: p.log}
	p.supervisor, err = supervisor.Open(ctx, host, supervisor.Config{
		Name:     "apptainer",
		Runtime:  runtime,
		Options:  supervisor.Options{LogMaxSize: setting.Bytes(site.LogMaxSize), LogMaxFiles: site.LogMaxFiles, MaxBackOff: site.MaxBackOff},
		OnStatus: p.setStatus,
		OnEvent:  p.reports.addEvent,
	})
	return box, err
}

func (p *podProcess) setStatus(_ *v1.Pod, status provider.Status) {
	if !status.Finished() {
		p.reports.change(func(report *spool.Report) { report.Status = status })
	}
	p.status.set(&status)
}

// readNotices returns when the batch step is gone.
func (p *podProcess) readNotices(channel *channel) error {
	for {
		m, _, err := channel.receive()
		if err != nil {
			return fmt.Errorf("the batch step is gone: %w", err)
		}
		switch m.Notice {
		case noticeNetworkReady:
			close(p.networkReady)
		case noticeTerminate:
			p.signals <- syscall.SIGTERM
		case noticeReread:
			poke(p.manifests.reread)
			poke(p.uplink.redial)
		}
	}
}
