package agent

import (
	"context"
	"fmt"
	"io"
)

// DoctorOptions is what Doctor needs.
type DoctorOptions struct {
	Environ map[string]string
	// CheckProvider says what the host lacks for the configured provider.
	CheckProvider func(*Config) error
	Version       string
	Out           io.Writer
}

// Doctor checks the configuration and the provider's needs. It changes nothing.
func Doctor(_ context.Context, opts DoctorOptions) (healthy bool) {
	config, err := LoadConfig(opts.Environ)
	if err == nil {
		err = opts.CheckProvider(config)
	}
	if err != nil {
		fmt.Fprintln(opts.Out, "FAIL ", err)
	}
	return err == nil
}
