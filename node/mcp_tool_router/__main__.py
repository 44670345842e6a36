from mcp_tool_router.cli import main

raise SystemExit(main())
