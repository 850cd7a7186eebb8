package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"time"
)

// exchange is a client's header: it sends Up bytes, and then gets Down.
type exchange struct{ Up, Down int64 }

// serveTraffic is the command of the pods that the gateway suite connects to.
func serveTraffic(address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			for {
				var e exchange
				if binary.Read(conn, binary.BigEndian, &e) != nil || receive(conn, e.Up) != nil || send(conn, e.Down) != nil {
					return
				}
			}
		}()
	}
}

// blockSize is large, so that the two ends cost little beside what is between them.
const blockSize = 256 << 10

func send(conn net.Conn, size int64) error {
	return inBlocks(size, conn.Write)
}

func receive(conn net.Conn, size int64) error {
	return inBlocks(size, func(block []byte) (int, error) { return io.ReadFull(conn, block) })
}

func inBlocks(size int64, move func([]byte) (int, error)) error {
	block := make([]byte, min(size, blockSize))
	for ; size > 0; size -= blockSize {
		if _, err := move(block[:min(size, blockSize)]); err != nil {
			return err
		}
	}
	return nil
}

// over returns once the last byte has come back.
func (e exchange) over(ctx context.Context, conn net.Conn) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	err := binary.Write(conn, binary.BigEndian, e)
	if err == nil {
		err = send(conn, e.Up)
	}
	if err == nil {
		err = receive(conn, e.Down)
	}
	if err != nil {
		return fmt.Errorf("exchanging data with %s: %w", conn.RemoteAddr(), err)
	}
	return nil
}

// timeAt includes the making of a new connection.
func (e exchange) timeAt(ctx context.Context, address string) (time.Duration, error) {
	began := time.Now()
	conn, err := dial(ctx, address)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	err = e.over(ctx, conn)
	return time.Since(began), err
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}
