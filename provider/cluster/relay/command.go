package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/miekg/dns"

	"github.com/vkubelet/vkubelet/provider"
)

// CommandName is that of the hidden command, whose one argument is the home cluster's domain.
const CommandName = "relay"

const (
	// tableWait is how long a new relay keeps DNSPort closed, and so its pod unready, for want of
	// a table. In a rollout the old relay answers meanwhile. With no agent, other names must still resolve.
	tableWait = 5 * time.Second
	// drainTime lets the remote cluster's proxies turn to the next relay before this one stops.
	drainTime = 5 * time.Second
)

// Command runs the relay.
func Command() provider.Command {
	return provider.Command{Name: CommandName, Run: func(args []string, _ func() (string, error)) int {
		log := slog.New(slog.NewTextHandler(os.Stderr, nil))
		if err := run(args, log); err != nil {
			log.Error("the relay has failed", "error", err)
			return 1
		}
		return 0
	}}
}

func run(args []string, log *slog.Logger) error {
	if len(args) != 1 {
		return errors.New("this command is for the cluster provider's own use, and takes the home cluster's domain")
	}
	upstream, err := nameServers("/etc/resolv.conf")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	signalled, stop := signal.NotifyContext(ctx, syscall.SIGTERM, os.Interrupt)
	defer stop()
	context.AfterFunc(signalled, func() { time.AfterFunc(drainTime, cancel) })

	var sockets net.ListenConfig
	links, err := sockets.Listen(ctx, "tcp", fmt.Sprint("127.0.0.1:", LinkPort))
	if err != nil {
		return err
	}
	server := NewServer("", log)
	go server.Serve(ctx, links)
	select {
	case <-server.hasTable:
	case <-time.After(tableWait):
	}
	udp, err := sockets.ListenPacket(ctx, "udp", fmt.Sprint(":", DNSPort))
	if err != nil {
		return err
	}
	tcp, err := sockets.Listen(ctx, "tcp", fmt.Sprint(":", DNSPort))
	if err != nil {
		return err
	}
	return server.ServeDNS(ctx, udp, tcp, args[0], upstream)
}

func nameServers(path string) (servers []netip.AddrPort, _ error) {
	config, err := dns.ClientConfigFromFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the name servers: %w", err)
	}
	for _, text := range config.Servers {
		if address, err := netip.ParseAddr(text); err == nil {
			servers = append(servers, netip.AddrPortFrom(address, 53))
		}
	}
	return servers, nil
}
