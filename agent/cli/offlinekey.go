package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/vkubelet/vkubelet/agent/systemd"
)

func (in *invocation) offlineKeyCommand() *cli.Command {
	var noTPM, remove bool
	return &cli.Command{
		Name:  "offline-key",
		Usage: "give the service the systemd credential that VKUBELET_OFFLINE_SECRETS needs",
		Description: "It encrypts a random key, with the TPM if there is one, and adds a drop-in to the unit. " +
			"An earlier key is kept if it can still be read, and replaced otherwise. The service is not restarted.",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "no-tpm", Usage: "do not use this machine's TPM", Destination: &noTPM, DisableDefaultText: true},
			&cli.BoolFlag{Name: "remove", Usage: "remove the key and the drop-in", Destination: &remove, DisableDefaultText: true},
		},
		Action: in.action(func() int {
			if os.Geteuid() != 0 {
				return in.report(errors.New("offline-key changes the systemd unit, so run it as root"))
			}
			if err := forbidCoreDumps(); err != nil {
				return in.report(err)
			}
			ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
			defer stop()
			if remove {
				return in.report(in.removeOfflineKey(ctx))
			}
			return in.report(in.installOfflineKey(ctx, !noTPM))
		}),
	}
}

func (in *invocation) installOfflineKey(ctx context.Context, useTPM bool) error {
	done, err := in.program.OfflineKey().Install(ctx, useTPM)
	if errors.Is(err, systemd.ErrUnusableTPM) {
		return fmt.Errorf("%w\nIt needs the TSS libraries: `apt install tpm2-tools` or `dnf install tpm2-tss` brings them. To do without the TPM, add --no-tpm", err)
	} else if err != nil {
		return fmt.Errorf("cannot install the key: %w", err)
	}
	if done.Lost != nil {
		fmt.Fprintf(in.stdout, "The earlier key is of no use: %v\nSecrets that were kept under it must come from the API server again.\n", done.Lost)
	}
	what := "Made a key"
	if done.Kept {
		what = "Kept the key"
	}
	fmt.Fprintf(in.stdout, "%s. It is in %s, %s.\n", what, done.Path, done.Protection)
	fmt.Fprintf(in.stdout, "With VKUBELET_OFFLINE_SECRETS=true in %s, run `systemctl restart %s`.\n", in.program.EnvFile(), in.program.Name)
	return nil
}

func (in *invocation) removeOfflineKey(ctx context.Context) error {
	if err := in.program.OfflineKey().Remove(ctx); err != nil {
		return fmt.Errorf("cannot remove the key: %w", err)
	}
	fmt.Fprintf(in.stdout, "The service has no key. With VKUBELET_OFFLINE_SECRETS unset in %s, run `systemctl restart %s`.\n", in.program.EnvFile(), in.program.Name)
	return nil
}
