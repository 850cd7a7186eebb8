//go:build linux

// Serve runs the tests' CSI driver until it is told to stop, and logs each call. Its CSIDriver
// must say attachRequired: false. It exits with 1 if a call broke a rule of the specification.
package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
)

func main() {
	opts := csidriver.Options{Log: slog.Default()}
	flag.StringVar(&opts.Name, "name", "test.csi.example.com", "the driver's name")
	flag.StringVar(&opts.NodeID, "node-id", "node", "the driver's name for the node")
	flag.StringVar(&opts.KubeletDir, "kubelet-dir", "", "the node's VKUBELET_KUBELET_DIR (required)")
	flag.StringVar(&opts.DataDir, "data-dir", "", "where each volume gets a folder (required)")
	flag.Parse()
	if opts.KubeletDir == "" || opts.DataDir == "" {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(csidriver.New(opts)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(driver *csidriver.Driver) error {
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer cancel()
	defer driver.Stop()
	if err := driver.Start(); err != nil {
		return err
	}
	<-ctx.Done()
	if violations := driver.Violations(); len(violations) > 0 {
		return fmt.Errorf("calls broke the rules: %q", violations)
	}
	return nil
}
