//! Modules, their kernels and their globals.

use gpu_device::cudarc::driver::sys::CUdevice_attribute;
use ptx_jit::{
    Arch, Arg, Cache, Compiler, Error, Input, LaunchConfig, Linker, Mismatch, Module, Program,
    Target, args,
};

use crate::{KERNELS, kernels, one_block, stream};

#[test]
#[ignore = "needs a GPU"]
fn an_unknown_name_lists_the_known_ones() {
    let (_, module) = kernels();
    let names = [
        "_ZN5image5scaleIfEEvPT_S1_j",
        "affine",
        "count",
        "look_up",
        "reverse",
        "scalars",
        "weigh",
    ];
    assert_eq!(module.kernel_names().collect::<Vec<_>>(), names);
    let message = module.kernel("afine").unwrap_err().to_string();
    assert_eq!(
        message,
        format!(
            "the module has no kernel \"afine\"; it has: {}",
            names.join(", ")
        )
    );
    for name in ["weight", "a\0b"] {
        let message = module.global(name).unwrap_err().to_string();
        assert!(message.ends_with("it has: launches, weights"), "{message}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn globals_are_read_and_written_and_outlive_the_module() {
    let (stream, module) = kernels();
    let (weights, weigh) = (
        module.global("weights").unwrap(),
        module.kernel("weigh").unwrap(),
    );
    drop(module);
    assert_eq!(weights.read::<f32>(&stream).unwrap(), [1.0, 2.0, 3.0, 4.0]);
    weights.write(&stream, &[5.0_f32, 6.0, 7.0, 8.0]).unwrap();
    let mut x = [2.0_f32; 4];
    // SAFETY: each of four threads scales one float.
    unsafe { weigh.launch(&stream, one_block(4), args![Arg::in_out(&mut x)]) }.unwrap();
    assert_eq!(x, [10.0, 12.0, 14.0, 16.0]);
    assert!(matches!(
        weights.write(&stream, &[0.0_f32; 5]),
        Err(Error::GlobalSize {
            bytes: 16,
            given_bytes: 20,
            ..
        })
    ));
    assert!(matches!(
        weights.read::<[u8; 3]>(&stream),
        Err(Error::GlobalSize { .. })
    ));
}

#[test]
#[ignore = "needs a GPU"]
fn a_module_unloads_with_its_last_user_unsanitized() {
    const BYTES: usize = 1 << 30;
    let ptx = format!(
        ".version 7.0\n.target sm_70\n.address_size 64\n.visible .global .b8 ballast[{BYTES}];
        .visible .entry touch() {{ st.global.u8 [ballast], 1; ret; }}"
    );
    let stream = stream();
    let linked = Linker::new()
        .input(Input::ptx(&ptx))
        .link(stream.context())
        .unwrap();
    // Together these modules are larger than the GPU.
    for _ in 0..stream.context().total_mem().unwrap() / BYTES + 2 {
        let touch = linked
            .load(stream.context())
            .unwrap()
            .kernel("touch")
            .unwrap();
        // SAFETY: the kernel writes one byte of its own module.
        unsafe { touch.launch(&stream, one_block(1), args![]) }.unwrap();
    }
    stream.synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn dynamic_shared_memory_is_raised_on_request() {
    const BYTES: u32 = 60_000;
    let (stream, module) = kernels();
    let reverse = module.kernel("reverse").unwrap();
    assert_eq!(reverse.static_shared_bytes(), 16);
    let config = LaunchConfig {
        shared_mem_bytes: BYTES,
        ..one_block(256)
    };
    let mut data: Vec<u32> = (0..BYTES / 4).collect();
    // SAFETY: the data and the shared memory both hold that many `u32`s.
    let mut launch =
        || unsafe { reverse.launch(&stream, config, args![Arg::in_out(&mut data), BYTES / 4]) };

    assert!(matches!(
        launch(),
        Err(Error::Launch {
            mismatch: Mismatch::SharedMemory { .. },
            ..
        })
    ));
    module
        .kernel("reverse")
        .unwrap()
        .allow_dynamic_shared_memory(BYTES)
        .unwrap();
    reverse.allow_dynamic_shared_memory(100).unwrap();
    launch().unwrap();
    assert!(data.into_iter().eq((0..BYTES / 4).rev()));

    let Err(Error::SharedMemory { limit, .. }) = reverse.allow_dynamic_shared_memory(u32::MAX)
    else {
        panic!()
    };
    reverse.allow_dynamic_shared_memory(limit).unwrap();
    assert_eq!(reverse.blocks_per_multiprocessor(256, limit).unwrap(), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn occupancy_fills_the_gpu_within_the_launch_bounds() {
    let (stream, module) = kernels();
    let affine = module.kernel("affine").unwrap();
    assert_eq!(affine.max_threads_per_block(), 128);
    let full = affine.full_occupancy(0).unwrap();
    let threads = full.block_dim.0;
    let multiprocessors = stream
        .context()
        .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        .unwrap();
    assert!((32..=128).contains(&threads), "{full:?}");
    assert_eq!(
        full.grid_dim.0,
        affine.blocks_per_multiprocessor(threads, 0).unwrap() * multiprocessors.unsigned_abs()
    );
    let blocks =
        [0, 1, threads as usize + 1].map(|items| affine.config_for(items).unwrap().grid_dim.0);
    assert_eq!(blocks, [1, 1, 2]);
    assert!(matches!(
        affine.config_for(usize::MAX),
        Err(Error::InvalidInput { .. })
    ));
}

#[test]
#[ignore = "needs a GPU"]
fn a_cubin_is_checked_through_the_driver() {
    let stream = stream();
    let linked = Linker::new()
        .input(Input::ptx(KERNELS))
        .link(stream.context())
        .unwrap();
    let misaligned = [&[0], linked.cubin()].concat();
    let module = Module::from_cubin(stream.context(), &misaligned[1..]).unwrap();
    let Some(signature) = module.kernel("affine").unwrap().signature().cloned() else {
        return assert!(
            gpu_device::driver_version().unwrap() < gpu_device::CudaVersion::new(12, 4)
        );
    };
    assert_eq!(
        signature
            .params()
            .iter()
            .map(|param| param.ty().size_in_bytes())
            .collect::<Vec<_>>(),
        [8, 8, 12]
    );
    assert_eq!(
        module
            .kernel("count")
            .unwrap()
            .signature()
            .unwrap()
            .params(),
        []
    );
    let scale = module.kernel("_ZN5image5scaleIfEEvPT_S1_j").unwrap();
    // SAFETY: with a count of zero the kernel touches nothing.
    let error =
        unsafe { scale.launch(&stream, one_block(1), args![0_u64, 2.0_f64, 0_u32]) }.unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("_param_1`: expected 4-byte value, got 8-byte float"),
        "{error}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn template_instances_load_by_name_from_either_target_and_from_the_cache() {
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    let context = stream.context();
    let compiler = Compiler::find()
        .unwrap()
        .with_cache(Cache::new(folder.path()));
    let program = Program::new(include_str!("../data/kernels.cu"))
        .instance("image::scale<double>")
        .instance("&weights");
    let ptx = compiler
        .compile(&program, Target::Ptx(Arch::of(context).unwrap()))
        .unwrap();

    for module in [
        compiler.load(context, &program),
        compiler.load(context, &program),
        ptx.load(context),
    ] {
        let module = module.unwrap();
        assert_eq!(module.global("&weights").unwrap().size_in_bytes(), 16);
        assert!(
            module
                .kernel("scale")
                .unwrap_err()
                .to_string()
                .contains("image::scale<double>")
        );
        let scale = module.kernel("image::scale<double>").unwrap();
        let mut data = [1.0, 2.0, 3.0];
        // SAFETY: the kernel scales three doubles.
        let wrong = unsafe {
            scale.launch(
                &stream,
                one_block(32),
                args![Arg::in_out(&mut data), 2_u64, 3],
            )
        };
        assert!(matches!(wrong, Err(Error::Launch { .. })));
        // SAFETY: as above.
        unsafe {
            scale.launch(
                &stream,
                one_block(32),
                args![Arg::in_out(&mut data), 2.0, 3],
            )
        }
        .unwrap();
        assert_eq!(data, [2.0, 4.0, 6.0]);
    }
}
