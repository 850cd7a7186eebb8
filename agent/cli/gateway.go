package cli

import (
	"context"
	"fmt"
	"net"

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
	return in.runDaemon(func() (daemon, error) {
		c, err := config.LoadGatewayServer(in.environ)
		return daemon{
			unknown: c.UnknownVariables(), logLevel: c.LogLevel, logFormat: c.LogFormat, node: c.NodeName, provider: "gateway",
			run: func(ctx context.Context, tel *telemetry.Telemetry) error { return in.serveGateway(ctx, c, tel) },
		}, err
	})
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
