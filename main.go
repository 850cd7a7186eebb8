// Vkubelet joins a Kubernetes cluster as a Node, and runs the pods that are
// scheduled to it on a provider.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/caarlos0/env/v10"
	"github.com/urfave/cli/v2"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/agent"
	"github.com/vkubelet/vkubelet/agent/systemd"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/container/dns"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/container/routes"
	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/plugin"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/telemetry"
)

// version is set by the linker: -X main.version=v1.2.3.
var version string

const (
	exitFailure = 1
	// exitUsage says that the command line or the configuration is wrong, so that
	// a restart would not help.
	exitUsage = 2
)

// gcPercent is half Go's default, as most of the agent's heap is a cache that seldom changes.
const gcPercent = 50

// providerKind is one value of VKUBELET_PROVIDER.
type providerKind struct {
	name    agent.ProviderName
	summary string
	opener  func(*agent.Config) provider.Open
	// trim drops from a cached pod what the provider does not read.
	trim func(*v1.Pod)
	// check says what the host lacks for the provider, and changes nothing.
	check func(*agent.Config) error
	// probe, for doctor, says what is wrong with a backend that may be away at start-up.
	probe func(context.Context, *agent.Config) error
}

func providerKinds() []providerKind {
	return []providerKind{
		{
			name:    agent.Container,
			summary: "runs OCI images on this Linux host, through crun or runc; needs root",
			opener:  func(config *agent.Config) provider.Open { return container.Opener(containerOptions(config)) },
			check:   func(config *agent.Config) error { return containerOptions(config).Check() },
		},
		{
			name:    agent.Process,
			summary: "runs each container's command as a process on this host; needs no root on Linux",
			opener:  func(config *agent.Config) provider.Open { return process.Opener(processOptions(config)) },
			check:   func(config *agent.Config) error { return processOptions(config).Check(string(config.StateDir)) },
		},
		{
			name:    agent.Cluster,
			summary: "runs each pod as a pod of another Kubernetes cluster",
			opener:  func(config *agent.Config) provider.Open { return cluster.Opener(clusterOptions(config)) },
			probe:   func(ctx context.Context, config *agent.Config) error { return clusterOptions(config).Probe(ctx) },
		},
		{
			name:    agent.Plugin,
			summary: "hands each pod to a plugin that speaks interLink's protocol, such as Slurm's",
			opener:  func(config *agent.Config) provider.Open { return plugin.Opener(pluginOptions(config)) },
			probe:   func(ctx context.Context, config *agent.Config) error { return pluginOptions(config).Probe(ctx) },
		},
		{
			name:    agent.Mock,
			summary: "runs nothing and reports each pod's lifecycle, for tests of the control plane",
			opener:  func(*agent.Config) provider.Open { return mock.Open },
			trim:    mock.Trim,
		},
	}
}

func (k providerKind) checkHost(config *agent.Config) error {
	if k.check == nil {
		return nil
	}
	return k.check(config)
}

func (k providerKind) diagnose(ctx context.Context, config *agent.Config) error {
	if k.probe == nil {
		return k.checkHost(config)
	}
	return k.probe(ctx, config)
}

func kindOf(config *agent.Config) providerKind {
	kinds := providerKinds()
	return kinds[slices.IndexFunc(kinds, func(k providerKind) bool { return k.name == config.Provider })]
}

func containerOptions(config *agent.Config) container.Options {
	var mirrors []image.Mirror
	for _, mirror := range config.RegistryMirrors {
		mirrors = append(mirrors, image.Mirror(mirror))
	}
	return container.Options{
		Runtime:       config.OCIRuntime,
		LogDir:        string(config.PodLogDir),
		SeccompDir:    string(config.SeccompDir),
		UnsafeSysctls: config.UnsafeSysctls,
		Reserved: v1.ResourceList{
			v1.ResourceCPU:    *resource.NewMilliQuantity(int64(config.ReservedCPU), resource.DecimalSI),
			v1.ResourceMemory: *resource.NewQuantity(int64(config.ReservedMemory), resource.BinarySI),
		},
		PodPIDs: int64(config.PodMaxPIDs),
		Images: image.Options{
			DockerConfig: string(config.DockerConfig), CAs: config.RegistryCA(), Mirrors: mirrors,
			PlainHTTP: config.PlainHTTPRegistries, MaxSize: int64(config.ImageMaxSize),
		},
		Network: network.Options{
			Bridge: config.PodNetwork == agent.BridgeNetwork, Routes: config.FeatureGates.Routes, MaxPods: config.Pods,
			BinDirs: config.CNIBinDirs, ConfDir: string(config.CNIConfDir),
		},
		DNS: dns.Options{ClusterDomain: string(config.ClusterDomain), ResolvConfPath: string(config.ResolvConf), ClusterDNS: config.ClusterDNS},
		Eviction: evict.Thresholds{
			MemoryBytes: int64(config.EvictionMemory),
			DiskPercent: config.EvictionDisk.Percent,
			DiskBytes:   int64(config.EvictionDisk.Size),
			Transition:  config.EvictionTransition,
		},
		Supervisor: supervisorOptions(config),
	}
}

func processOptions(config *agent.Config) process.Options {
	// These describe the agent's user, and are no settings of its own.
	environ := env.ToMap(os.Environ())
	return process.Options{
		Home:             environ["HOME"],
		RuntimeDir:       environ["XDG_RUNTIME_DIR"],
		FirstUID:         config.ProcessUIDs.First,
		LastUID:          config.ProcessUIDs.Last,
		AllowRunAsUser:   config.ProcessAllowRunAsUser,
		Path:             string(config.ProcessPath),
		AllowedHostPaths: config.AllowedHostPaths,
		Unconfined:       config.ProcessUnconfined,
		Credentials:      append(config.CredentialFiles(), telemetry.KeyFiles(environ)...),
		ReadablePaths:    config.ProcessReadablePaths,
		PodPIDs:          int64(config.PodMaxPIDs),
		Supervisor:       supervisorOptions(config),
	}
}

func clusterOptions(config *agent.Config) cluster.Options {
	return cluster.Options{
		Remote: config.Remote(), AllowHostAccess: config.RemoteAllowHostAccess, NodeSelector: config.RemoteNodeSelector, PodsRouted: config.PodsRouted,
		LoadBalancers: config.FeatureGates.LoadBalancer, LoadBalancerClass: config.RemoteBalancerClass, ClusterDomain: string(config.ClusterDomain),
	}
}

func pluginOptions(config *agent.Config) plugin.Options {
	return plugin.Options{
		URL:               config.PluginURL.URL(),
		CA:                config.PluginCA(),
		CertFile:          string(config.PluginCertFile),
		KeyFile:           string(config.PluginKeyFile),
		TokenFile:         string(config.PluginTokenFile),
		AllowPlainSecrets: config.PluginPlainSecrets,
		Dialect:           plugin.Dialect(config.PluginDialect),
		PollPeriod:        config.PluginPollPeriod,
		Timeout:           config.PluginTimeout,
	}
}

func supervisorOptions(config *agent.Config) supervisor.Options {
	return supervisor.Options{
		Logs:           crilog.Limits{MaxSize: int64(config.PodLogMaxSize), MaxFiles: config.PodLogMaxFiles},
		MaxBackOff:     config.MaxRestartBackOff,
		ExternalKeeper: !config.StartKeeper,
	}
}

func main() {
	// A container's start passes through here, so it skips the command-line parser.
	if len(os.Args) > 1 && os.Args[1] == "keeper" {
		os.Exit(daemon.Main(os.Args[2:], func() (string, error) { return agent.StateDir(env.ToMap(os.Environ())) }))
	}
	if len(os.Args) > 1 && os.Args[1] == launch.Command {
		os.Exit(launch.Main(os.Args[2:]))
	}
	if len(os.Args) > 1 && os.Args[1] == container.PauseCommand {
		container.Pause()
		return
	}
	os.Exit(execute(os.Args, env.ToMap(os.Environ()), os.Stdout, os.Stderr))
}

// execute runs a command line and returns its exit code.
func execute(args []string, environ map[string]string, stdout, stderr io.Writer) int {
	var code int
	action := func(do func() int) cli.ActionFunc {
		return func(c *cli.Context) error {
			switch {
			case !c.Args().Present():
				code = do()
				return nil
			case c.Command.Name == c.App.Name:
				return fmt.Errorf("unknown command %q", c.Args().First())
			}
			return fmt.Errorf("%s takes no arguments, but got %q", c.Command.Name, c.Args().First())
		}
	}
	badFlag := func(_ *cli.Context, err error, _ bool) error {
		return fmt.Errorf("%w; settings are environment variables, not flags", err)
	}
	run := action(func() int { return runAgent(environ, stderr) })
	const readsEnvFile = "Unless VKUBELET_PROVIDER is set, it takes the service's settings from " + systemd.EnvFile + "."
	byHand := func(do func(map[string]string) int) cli.ActionFunc {
		return action(func() int { return do(withServiceSettings(environ, systemd.EnvFile, stderr)) })
	}

	app := &cli.App{
		Name:        "vkubelet",
		Usage:       "join a Kubernetes cluster as a Node, and run its pods on a provider",
		Description: "Settings are environment variables, listed in docs/configuration.md. Only VKUBELET_PROVIDER is required.",
		Version:     buildVersion(),
		Action:      run,
		Commands: []*cli.Command{
			{Name: "run", Usage: "run the node (the default)", Action: run},
			{
				Name:        "doctor",
				Usage:       "check the configuration, the cluster and this host, and say how to fix what is wrong",
				Description: "It changes nothing. " + readsEnvFile,
				Action:      byHand(func(environ map[string]string) int { return doctor(environ, stdout) }),
			},
			{
				Name:        "config",
				Usage:       "print every variable with its value, default and meaning",
				Description: "Secrets are hidden. " + readsEnvFile,
				Action:      byHand(func(environ map[string]string) int { return exitCode(agent.PrintConfig(stdout, environ), stderr) }),
			},
			{Name: "providers", Usage: "list the values of VKUBELET_PROVIDER", Action: action(func() int { return listProviders(stdout) })},
			{
				Name:        "reset",
				Usage:       "end the pods, and remove all that the agent made on this host",
				Description: "Stop the agent first. Pods get no grace period, and their logs and emptyDir volumes are deleted. The API server is not contacted. " + readsEnvFile,
				Action:      byHand(func(environ map[string]string) int { return exitCode(reset(environ, stdout, stderr), stderr) }),
			},
			{Name: "version", Usage: "print the version", Action: action(func() int { return printVersion(stdout) })},
		},
		Writer:         stdout,
		ErrWriter:      stderr,
		OnUsageError:   badFlag,
		ExitErrHandler: func(*cli.Context, error) {},
	}
	for _, command := range app.Commands {
		command.OnUsageError, command.HideHelpCommand = badFlag, true
	}
	if err := app.Run(args); err != nil {
		fmt.Fprintf(stderr, "vkubelet: %v\nRun 'vkubelet help' for the commands.\n", err)
		return exitUsage
	}
	return code
}

func runAgent(environ map[string]string, stderr io.Writer) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()

	if err := proc.ForbidDumps(); err != nil {
		return exitCode(err, stderr)
	}
	// What is private says so in its mode; the rest, such as a hostPath, is for pods to read.
	syscall.Umask(0o022)
	if environ["GOGC"] == "" {
		debug.SetGCPercent(gcPercent)
	}

	config, err := agent.LoadConfig(environ)
	if err == nil {
		err = kindOf(config).checkHost(config)
	}
	var tel *telemetry.Telemetry
	if err == nil {
		tel, err = telemetry.Setup(ctx, telemetry.Options{
			Log:    telemetry.LogOptions{Level: slog.Level(config.LogLevel), JSON: config.LogFormat == agent.LogJSON},
			Stderr: stderr, Environ: environ,
			Node: config.NodeName, Provider: string(config.Provider), OS: cmp.Or(config.OS, runtime.GOOS), Version: buildVersion(),
		})
	}
	if err != nil {
		warnOfUnknown(environ, telemetry.NewLogger(stderr, telemetry.LogOptions{}))
		fmt.Fprintln(stderr, "vkubelet:", err)
		return exitUsage
	}
	defer tel.Shutdown()
	warnOfUnknown(environ, tel.Log)

	kind := kindOf(config)
	options := agent.Options{Config: config, Open: kind.opener(config), Trim: kind.trim, Version: buildVersion(), Log: tel.Log, Metrics: tel.Metrics}
	if err := agent.Run(ctx, options); err != nil {
		tel.Log.Error("vkubelet stopped: "+err.Error(), "node", config.NodeName)
		return failureCode(err)
	}
	return 0
}

func warnOfUnknown(environ map[string]string, log *slog.Logger) {
	for _, unknown := range agent.UnknownVariables(environ) {
		log.Warn("ignoring an unknown variable", "variable", unknown.Name, "didYouMean", unknown.Nearest)
	}
}

func reset(environ map[string]string, stdout, stderr io.Writer) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	log := telemetry.NewLogger(stderr, telemetry.LogOptions{Level: slog.LevelWarn})
	telemetry.RouteLibraries(log)

	err := agent.Reset(ctx, agent.ResetOptions{
		Environ: environ,
		Opener: func(config *agent.Config) provider.Open {
			config.StartKeeper = true       // its unit may be stopped or gone
			config.ProcessUnconfined = true // no pod will start, so the host need not be able to confine one
			return kindOf(config).opener(config)
		},
		StopKeeper: func(ctx context.Context, stateDir string) error {
			client, err := keeper.Open(keeper.Config{StateDir: stateDir, Log: log})
			if err != nil {
				return err
			}
			return client.Shutdown(ctx)
		},
		Out: stdout,
		Log: log,
	})
	if err != nil {
		return fmt.Errorf("cannot reset: %w", err)
	}
	return nil
}

func doctor(environ map[string]string, stdout io.Writer) int {
	// The libraries' own complaints would only repeat its findings.
	telemetry.RouteLibraries(slog.New(slog.DiscardHandler))
	check := func(ctx context.Context, config *agent.Config) error { return kindOf(config).diagnose(ctx, config) }
	options := agent.DoctorOptions{Environ: environ, CheckProvider: check, InspectRoutes: routes.Inspect, CheckTelemetry: telemetry.Check, Version: buildVersion(), Out: stdout}
	if agent.Doctor(context.Background(), options) {
		return 0
	}
	return exitFailure
}

// withServiceSettings lets a command that is run by hand see what the service
// sees. The environment wins; one that names a provider stands alone.
func withServiceSettings(environ map[string]string, path string, stderr io.Writer) map[string]string {
	if environ["VKUBELET_PROVIDER"] != "" {
		return environ
	}
	text, err := os.ReadFile(path)
	if err != nil {
		if !errors.Is(err, fs.ErrNotExist) {
			fmt.Fprintf(stderr, "vkubelet: going on without the service's settings, which root can read: %v\n", err)
		}
		return environ
	}
	settings, complaints := systemd.ParseEnvFile(string(text))
	fmt.Fprintln(stderr, "Using the settings in", path)
	for _, complaint := range complaints {
		fmt.Fprintf(stderr, "vkubelet: %s: %s\n", path, complaint)
	}
	for name, value := range environ {
		// A shell's KUBECONFIG is its user's, not the node's.
		if name != "KUBECONFIG" {
			settings[name] = value
		}
	}
	return settings
}

// exitCode reports the error, if there is one.
func exitCode(err error, stderr io.Writer) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(stderr, "vkubelet:", err)
	return failureCode(err)
}

func failureCode(err error) int {
	if _, misconfigured := errors.AsType[*agent.ConfigError](err); misconfigured {
		return exitUsage
	}
	return exitFailure
}

func listProviders(stdout io.Writer) int {
	for _, kind := range providerKinds() {
		fmt.Fprintf(stdout, "%-10s %s\n", kind.name, kind.summary)
	}
	return 0
}

func printVersion(stdout io.Writer) int {
	fmt.Fprintf(stdout, "vkubelet %s (%s, %s/%s)\n", buildVersion(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return 0
}

func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
