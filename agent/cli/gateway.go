package cli

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway/server"
	"github.com/vkubelet/vkubelet/telemetry"
)

// A gateway that starts at a new address rewrites every slice, and must not wait for its own rate limit.
const gatewayQPS, gatewayBurst = 1000, 2000

func (in *invocation) runGateway() int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := forbidCoreDumps(); err != nil {
		return in.report(err)
	}
	if in.environ["GOGC"] == "" {
		debug.SetGCPercent(gcPercent)
	}

	c, err := config.LoadGatewayServer(in.environ)
	var tel *telemetry.Telemetry
	if err == nil {
		tel, err = telemetry.Setup(ctx, telemetry.Options{
			Log:    telemetry.LogOptions{Level: slog.Level(c.LogLevel), JSON: c.LogFormat == config.LogJSON},
			Stderr: in.stderr, Environ: in.environ,
			Node: c.NodeName, Provider: "gateway", OS: runtime.GOOS, Version: in.program.Version,
		})
	}
	if err != nil {
		warnOfUnknown(c.UnknownVariables(), telemetry.NewLogger(in.stderr, telemetry.LogOptions{}))
		in.report(err)
		return exitUsage
	}
	defer tel.Shutdown()
	warnOfUnknown(c.UnknownVariables(), tel.Log)

	go returnMemory(ctx)
	if err := in.serveGateway(ctx, c, tel); err != nil {
		tel.Log.Error("the gateway has stopped", "error", err)
		return exitFailure
	}
	return 0
}

func (in *invocation) serveGateway(ctx context.Context, c *config.GatewayServer, tel *telemetry.Telemetry) error {
	client, err := kube.NewClient(c.Credentials, kube.ClientOptions{Version: in.program.Version, QPS: gatewayQPS, Burst: gatewayBurst})
	if err != nil {
		return err
	}
	events := kube.NewEvents(client.CoreV1())
	defer events.Close()
	gateway, err := server.New(server.Options{
		Settings: c.Settings(), Client: client, Leases: client.Heartbeat.CoordinationV1(), Events: events.GatewayRecorder(c.NodeName), Log: tel.Log,
	})
	if err != nil {
		return err
	}

	parts, ctx := errgroup.WithContext(ctx)
	health := &httpapi.Health{Ready: []httpapi.Check{{Name: "gateway", Run: func(context.Context) error { return gateway.CheckReady() }}}}
	for _, address := range c.HealthAddresses() {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err != nil {
			return fmt.Errorf("cannot serve health checks: %w; set VKUBELET_METRICS_ADDR to a free address, or to off", err)
		}
		tel.Log.Info("serving health checks", "address", listener.Addr().String())
		parts.Go(func() error { return httpapi.ServeHealth(ctx, listener, health, tel.Metrics) })
	}
	tel.Log.Info("starting the gateway", "version", in.program.Version, "pod", c.Namespace+"/"+c.PodName, "apiServer", client.URL.String())
	parts.Go(func() error { return gateway.Run(ctx) })
	return parts.Wait()
}
