package daemon

import (
	"context"
	"log/slog"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

// Command is the hidden command that a provider lists if the keeper holds its containers.
func Command() provider.Command {
	return provider.Command{Name: "keeper", Run: Main, Stop: stopForReset}
}

func stopForReset(ctx context.Context, stateDir string, log *slog.Logger) error {
	client, err := keeper.Open(keeper.Config{StateDir: stateDir, Log: log})
	if err != nil {
		return err
	}
	return client.Shutdown(ctx)
}
